"""Browser tests of the admin pages."""

import os
import signal

import pytest

from tests.support import wait_until
from tests.support.browser import (
    click_button,
    is_within_viewport,
    log_in,
    restart_server,
    stop_server,
    wait_for_text,
)

QUEUE_URL = "/admin/ordoq/queue/"
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def page(page):
    log_in(page, "root")
    page.get_by_role("link", name="Queue", exact=True).first.click()
    return page


def start_blocking_jobs(example, *names):
    example.start_scenario("admin_data.run_blocking_jobs", *names)


def test_admin_finds_inspects_and_controls_jobs(example, page):
    wait_for_text(page, "No problems found")
    example.run_scenario("admin_data.enqueue_failing_and_delayed_jobs", MARKUP)
    wait_for_text(page, "16 jobs failed in the last hour")
    wait_for_text(page, "Failed jobs (10 of 16)")
    page.click("text=See the jobs")
    page.locator("#result_list a").first.click()
    wait_for_text(page, f"ValueError: {MARKUP}")
    wait_for_text(page, "in explode")
    click_button(page, "Discard")
    click_button(page, "Yes, discard")
    wait_for_text(page, "Discarded the job")

    page.goto(f"{QUEUE_URL}jobs/?state=failed&task=tests.project.tasks.explode&preset=default")
    page.check("#action-toggle")
    page.select_option("[name=action]", "retry")
    with page.expect_navigation():
        page.click("[name=index]")
    wait_for_text(page, "Retry 15 jobs?")
    click_button(page, "Yes, retry")
    wait_for_text(page, "Retried 15 jobs")

    page.goto(QUEUE_URL)
    page.click("text=Find a job")
    page.fill("[name=q]", MARKUP)
    page.press("[name=q]", "Enter")
    page.locator("#result_list").get_by_text("tests.project.tasks.record").click()
    wait_for_text(page, "delayed")
    assert "top secret" not in page.content() and page.locator(".ordoq img").count() == 0
    click_button(page, "Cancel")
    click_button(page, "Yes, cancel")
    wait_for_text(page, "of tests.project.tasks.record")

    page.goto(QUEUE_URL)
    click_button(page, "Run now")
    wait_for_text(page, "Enqueued example_project.demo.tasks.count_members")
    click_button(page, "Close the gate")
    page.get_by_label("Reason").fill(MARKUP)
    click_button(page, "Yes, close the gate")
    wait_for_text(page, f"The gate is closed: {MARKUP}")
    click_button(page, "Open the gate")
    page.goto("/admin/")
    for entry in ("Discarded the job", "Retried 15 jobs", "Cancelled the job", "Opened the gate"):
        assert entry in page.inner_text("#recent-actions-module")


def test_select_all_affects_only_counted_jobs_and_store_outage_is_reported(example, page):
    example.run_scenario("admin_data.enqueue_delayed_jobs", 120)
    page.goto(f"{QUEUE_URL}jobs/?state=delayed")
    page.check("#action-toggle")
    page.click("text=Select all 120")
    page.select_option("[name=action]", "cancel")
    page.click("[name=index]")
    wait_for_text(page, "Cancel 120 jobs?")
    example.run_scenario("admin_data.enqueue_delayed_jobs", 120)
    click_button(page, "Yes, cancel")
    wait_for_text(page, "Cancelled 120 jobs")

    example.run_scenario("admin_data.drop_controls_table")
    page.reload()
    wait_for_text(page, "Persisted jobs are not listed. The store is unavailable")
    page.goto(QUEUE_URL)
    click_button(page, "Pause email")
    wait_for_text(page, "The store: was not updated")


def test_refresh_preserves_view_state_and_stale_data_is_flagged(example, page):
    button = page.get_by_role("button", name="Pause email")
    button.focus()
    button.hover()
    presets = page.get_by_role("region", name="Presets")
    get_view_state = "e => [e.scrollLeft, String(getSelection()), document.activeElement.ariaLabel]"
    presets.evaluate("e => getSelection().selectAllChildren(e.querySelector('tbody td'))")
    presets.evaluate("e => e.scrollLeft = 40")
    initial_state = presets.evaluate(get_view_state)
    assert initial_state[1] == "default"
    start_blocking_jobs(example, "a")
    wait_for_text(page, "3/10 (30%)")
    assert presets.evaluate(get_view_state) == initial_state
    assert len(page.get_attribute("#ordoq-depth polyline", "points").split()) > 1

    assert page.locator("#ordoq-stale").is_hidden()
    os.killpg(example.server.pid, signal.SIGSTOP)
    wait_for_text(page, "The data below is stale")
    os.killpg(example.server.pid, signal.SIGCONT)
    page.wait_for_selector("#ordoq-stale", state="hidden")


def test_double_click_acts_once_and_message_includes_job_id(example, page):
    def double_click_button(name):
        """Send the second click to the page that the first click loaded."""
        button = page.get_by_role("button", name=name).first
        with page.expect_navigation():
            button.click()
        page.locator(".ordoq button").last.hover()
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)

    double_click_button("Pause email")
    wait_for_text(page, "Paused the preset email")
    assert example.get_status()["store"]["paused_presets"] == ["email"]

    start_blocking_jobs(example, "a", "b")
    wait_until(lambda: example.get_status()["totals"]["in_flight"] == 2)
    page.reload()
    job_id = page.get_by_role("button", name="Cancel").first.get_attribute("aria-label").split()[1]
    double_click_button(f"Cancel {job_id}")
    wait_for_text(page, "Cancel this job?")
    click_button(page, "Yes, cancel")
    wait_for_text(page, f"Cancelled the job {job_id} of tests.project.tasks.report")
    wait_until(lambda: example.get_status()["totals"]["in_flight"] == 1)


def test_page_under_content_security_policy_refreshes_and_is_accessible(example, page):
    example.write("csp")
    stop_server(example, signal.SIGTERM)
    restart_server(example)
    wait_until(lambda: len(example.get_status()["processes"]) == 3)
    assert "nonce-" in page.reload().headers.get("content-security-policy", "")
    start_blocking_jobs(example, "a")
    wait_for_text(page, "3/10 (30%)")
    assert is_within_viewport(page)
    assert page.locator("[data-key=Running] a").bounding_box()["height"] < 60  # 3 text lines.
    buttons = page.locator(".ordoq button")
    labels = buttons.evaluate_all("buttons => buttons.map(button => button.ariaLabel)")
    assert len(labels) == len(set(labels)) > 5

    def get_chart_background(scheme):
        page.emulate_media(color_scheme=scheme)
        return page.evaluate("getComputedStyle(document.querySelector('figure svg')).background")

    assert get_chart_background("dark") != get_chart_background("light")


def test_pause_state_is_displayed_before_and_after_restart(example, page):
    def get_row_text(preset):
        return page.locator(f"[data-key=Presets] tbody[data-key={preset}]").inner_text()

    def get_paused_flags():
        return [process.get("paused") for process in example.get_status()["processes"]]

    wait_until(lambda: len(example.get_status()["processes"]) == 3)
    click_button(page, "Pause all")
    wait_for_text(page, "Every preset is paused")
    assert "paused" in get_row_text("email") and "0/6" in get_row_text("report")
    stop_server(example, signal.SIGTERM)
    restart_server(example)
    wait_until(lambda: get_paused_flags() == [True] * 3)
    page.reload()
    click_button(page, "Resume all")
    wait_for_text(page, "No problems found")
    example.start_script("ordoq.pause(); tasks.wait_for_file('never')")
    wait_for_text(page, "Only 1 of 4 processes are paused, so jobs still run")


@pytest.mark.parametrize("page", [1280], indirect=True)
def test_actions_require_permission_post_and_csrf_token(example, page):
    def post_action(action):
        cookies = {cookie["name"]: cookie["value"] for cookie in page.context.cookies()}
        form = {"action": action, "csrfmiddlewaretoken": cookies["csrftoken"]}
        return page.request.post(f"{QUEUE_URL}act/", form=form)

    assert page.request.post(QUEUE_URL, form={"action": "pause"}).status == 403
    assert page.request.get(f"{QUEUE_URL}?action=pause").ok
    assert "e=1" in page.request.get(f"{QUEUE_URL}jobs/?payload__contains=secret").url
    page.context.clear_cookies()
    assert "/login/" in page.request.get(QUEUE_URL).url
    log_in(page, "staff")
    assert page.get_by_text("Ordoq").count() == 0
    for path in ("?refresh", "jobs/", "jobs/1/"):
        assert page.request.get(QUEUE_URL + path).status == 403
    assert post_action("pause").status == 403
    page.context.clear_cookies()
    log_in(page, "deleter")
    assert post_action("discard").status == 403
    page.context.clear_cookies()
    log_in(page, "viewer")
    assert page.goto(QUEUE_URL).ok and page.locator(".ordoq button").count() == 0
    assert post_action("pause").status == post_action("discard").status == 403
    assert not any(process["paused"] for process in example.get_status()["processes"])
    assert "No changes" in example.manage("makemigrations", "--dry-run", "ordoq", "demo").stdout
