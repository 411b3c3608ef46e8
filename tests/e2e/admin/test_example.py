"""Browser tests of the example project."""

import re
import signal

from tests.support import wait_until
from tests.support.browser import (
    click_button,
    is_within_viewport,
    log_in,
    restart_server,
    stop_server,
    wait_for_text,
)
from tests.support.project import ROOT


def submit_sign_up_form(page, address):
    page.get_by_label("Email").fill(address)
    click_button(page, "Sign up")


def is_in_viewport(page, text):
    wait_for_text(page, text)
    # bounding_box() returns None while a refresh is replacing the element.
    box = wait_until(page.get_by_text(text).first.bounding_box)
    return 0 <= box["y"] <= page.viewport_size["height"] - box["height"]


def test_export_survives_reload_other_actions_failed_poll_and_sigkill(example, page):
    page.goto("/")
    click_button(page, "Export")
    page.wait_for_function("document.querySelector('progress')?.value > 0")
    page.reload()
    click_button(page, "Call the webhook")
    page.route("**/results/", lambda route: route.abort(), times=1)
    stop_server(example, signal.SIGKILL)
    wait_for_text(page, "The server does not answer")
    # Expire the lease now. Its 30 seconds would use most of the next wait's timeout.
    example.query("UPDATE ordoq_lease SET expires_at = 0")
    restart_server(example)
    wait_for_text(page, "Download")
    with page.expect_download() as download:
        page.click("text=Download")
    assert len(download.value.path().read_text().splitlines()) == 5001

    example.manage("ordoq_control", "close-gate", "maintenance")
    click_button(page, "Export")
    assert re.fullmatch("Refused.*maintenance.*", page.get_by_role("alert").inner_text())


def test_sign_up_rejects_duplicate_address_and_preserves_invalid_input(example, page):
    page.goto("/")
    page.get_by_label("Email").fill("new@example.com")
    submit_twice = (ROOT / "tests/scenarios/admin_submit_twice.js").read_text()
    assert page.locator("#mail").evaluate(submit_twice) == [True, True]
    page.get_by_role("button", name="Sign up").dblclick()
    wait_for_text(page, "Sent the welcome mail to new@example.com")
    assert page.get_by_role("alert").count() == 0
    submit_sign_up_form(page, "New@Example.com")
    wait_for_text(page, "That address has signed up already")
    submit_sign_up_form(page, "typo@example")
    wait_for_text(page, "Enter a valid email address")
    assert page.get_by_label("Email").input_value() == "typo@example"
    assert page.request.get(page.url).ok and example.output.count("To: ") == 1


def test_job_results_appear_in_viewport_of_their_button(page):
    page.goto("/")
    submit_sign_up_form(page, f"{'long' * 15}@{'name' * 15}.invalid")
    assert is_in_viewport(page, "Failed: there is no mailbox") and is_within_viewport(page)
    click_button(page, "Call the partner")
    assert is_in_viewport(page, "of 10 calls")
    click_button(page, "Call the webhook")
    for _ in range(6):
        click_button(page, "Build the report")
    page.wait_for_function("document.querySelectorAll('#report li').length == 6")
    wait_for_text(page, "Made 10 of 10 calls")
    wait_for_text(page, "Delivered on attempt 3")


def test_home_page_instructions_and_admin_link_work(example, page):
    password = example.manage("demo_account").stdout.split()[-1]
    assert example.manage("demo_account").stdout.split()[-1] == password == example.read("password")
    page.goto("/")
    command = page.inner_text("#command")
    assert "count_members" in example.run("sh", "-c", command, cwd="/").stdout

    click_button(page, "Remind me")
    stop_server(example, signal.SIGTERM)
    wait_for_text(page, "The server does not answer")
    restart_server(example)
    page.wait_for_selector("#away", state="hidden")
    log_in(page, "demo", password)
    page.goto("/")
    click_button(page, "Import prices")
    page.click("text=See it in the admin")
    wait_for_text(page, "ValueError: the price list has no header")
    click_button(page, "Retry")
    page.goto("/")
    for text in ("Imported", "Reminded you at", "Members at"):
        wait_for_text(page, text)
