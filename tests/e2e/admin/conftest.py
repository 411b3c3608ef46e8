"""Fixtures that serve the example project and open it in Chromium at two viewport widths."""

import pytest
lazy from playwright.sync_api import expect, sync_playwright

from tests.support import TEST_TIMEOUT
from tests.support.browser import SERVER
from tests.support.project import create_project
from tests.support.services import find_program


def configure_example(project):
    project.environment |= {
        "DJANGO_SETTINGS_MODULE": "example_settings",
        "EXAMPLE_DATA_DIR": str(project.directory),
    }
    project.copy_file("admin_settings.py", "example_settings.py")


@pytest.fixture(scope="session")
def example_databases():
    """Return the contents of the example project's migrated SQLite files, by file name."""
    with create_project() as project:
        configure_example(project)
        project.migrate()
        project.run_scenario("admin_data.create_users")
        return {path.name: path.read_bytes() for path in project.directory.glob("*.sqlite3*")}


@pytest.fixture
def example(project, example_databases):
    configure_example(project)
    for name, content in example_databases.items():
        (project.directory / name).write_bytes(content)
    project.server = project.serve(SERVER)
    return project


# The scope is not "session", because Playwright runs an event loop on the test thread.
@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=TEST_TIMEOUT * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=find_program("chromium"),
            args=["--disable-background-networking", "--disable-component-update", "--disable-gpu"],
        )
        yield browser
        browser.close()


@pytest.fixture(params=[1280, 390])
def page(request, example, browser):
    page = browser.new_page(
        base_url=f"http://127.0.0.1:{example.port}",
        viewport={"width": request.param, "height": 800},
    )
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: errors.append(dialog.message))

    def record_external_request(page_request):
        if "//127.0.0.1:" not in page_request.url:
            errors.append(page_request.url)

    page.on("request", record_external_request)
    yield page
    page.context.close()
    assert not errors
