"""Wagtail, which imports the Tasks API backport, configured as in docs/integrations.md."""

import re
import sys

import pytest

from tests.support.project import ROOT

pytestmark = pytest.mark.timeout(300)


def test_documented_settings_keep_search_index_current(project):
    project.environment.pop("DJANGO_SETTINGS_MODULE")
    directory = project.directory / "wagtail_project"
    directory.mkdir()
    project.run("wagtail", "start", "mysite", directory)
    documentation = (ROOT / "docs/integrations.md").read_text()
    documented_settings = re.search(r"## Wagtail.*?```python\n(.*?)```", documentation, re.S)[1]
    with open(directory / "mysite/settings/base.py", "a") as settings:
        settings.write(f"{documented_settings}\nORDOQ_RUNTIME_DIR = {str(project.directory)!r}\n")
    project.run(sys.executable, "manage.py", "migrate", cwd=directory)
    code = "from tests.scenarios import libraries_wagtail as s; s.publish_and_search_pages()"
    result = project.run(sys.executable, "manage.py", "shell", "-c", code, cwd=directory)
    assert "raised TaskResultDoesNotExist" in result.stdout
