"""Runs the examples in the docs, in a project that has only them and stubs of their imports."""

import re

import pytest

from tests.support.project import ROOT
from tests.support.store import use_store


@pytest.mark.parametrize("page", ["celery", "retries", "timing"])
def test_documented_examples_run(project, page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S)
    files = {"shop/__init__.py": "", "shop/search.py": "from .orders import index"}
    for block in blocks:
        name = block.partition("\n")[0].removeprefix("# ")
        files[name] = files.get(name, "") + block
    exec(files.pop("settings.py", ""), {}, settings := {})
    for name in ("orders", "partner"):
        project.copy_file(f"docs_examples_{name}.py", f"shop/{name}.py")
    for name, code in files.items():
        project.write(name, code)
    use_store(project, INSTALLED_APPS=["ordoq_django", "tests.project", "shop"], **settings)
    project.run_scenario(f"docs_examples.check_{page}_page")
    if "shop/tests.py" in files:
        assert "Ran 1 test" in project.manage("test", "shop").stderr
