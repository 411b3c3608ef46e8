import os

from tests.support import TEST_TIMEOUT, wait_until
from tests.support.project import GUNICORN
from tests.support.services import is_listening

SERVER = f"{GUNICORN} -w 3 example_project.wsgi"


def wait_for_text(page, text):
    page.get_by_text(text).filter(visible=True).first.wait_for(timeout=TEST_TIMEOUT * 2000)


def click_button(page, name):
    with page.expect_navigation():
        page.get_by_role("button", name=name).first.click()


def log_in(page, user, password=None):
    page.goto("/admin/login/")
    page.fill("[name=username]", user)
    page.fill("[name=password]", password or user)
    page.click("[type=submit]")
    wait_for_text(page, "Site administration")


def is_within_viewport(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def stop_server(project, signal):
    os.killpg(project.server.pid, signal)
    project.server.wait(TEST_TIMEOUT)


def restart_server(project):
    """Start a server on the previous port, so that an open page can reconnect."""
    project.server = project.start(*SERVER.format(port=project.port).split())
    # Chromium replaces the page with an error page if a navigation finds the port closed.
    wait_until(lambda: is_listening(project.port), "the server")
