"""Runs the README's quickstart in a new project, with the package installed by pip."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import wait_until
from tests.support.project import ROOT
from tests.support.services import find_free_port

pytestmark = pytest.mark.timeout(600)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_quickstart_runs_job_and_resumes_persisted_job(tmp_path, source):
    def run_command(*command):
        result = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, env=environment
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("PYTHONPATH", "DJANGO_SETTINGS_MODULE")
    }
    source_copy = tmp_path / "source"
    shutil.copytree(ROOT / "ordoq_django", source_copy / "ordoq_django")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source_copy)
    if source == "wheel":
        run_command(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", source_copy)
        (requirement,) = tmp_path.glob("dist/*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            run_command("git", "-C", source_copy, *identity, *command)
        requirement = f"git+{source_copy.as_uri()}"
    python = tmp_path / "venv/bin/python"
    run_command(sys.executable, "-m", "venv", "venv")
    run_command(python, "-m", "pip", "install", requirement)
    (package,) = tmp_path.glob("venv/lib/*/site-packages/ordoq_django")
    assert (package / "py.typed").exists()
    assert (package / "contrib/admin/static/ordoq_admin/queue.js").exists()

    run_command(python, "-m", "django", "startproject", "mysite", ".")
    settings, task, usage = re.findall(
        r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S
    )[:3]
    with open(tmp_path / "mysite/settings.py", "a") as file:
        file.write(settings)
    (tmp_path / "mysite/tasks.py").write_text(task)
    run_command(python, "manage.py", "migrate")
    code = f"from mysite.tasks import *\n{usage}"
    assert "Welcome, ada@example.com" in run_command(python, "manage.py", "shell", "-c", code)
    assert "email" in run_command(python, "manage.py", "ordoq_status")

    # The shell exits before its job starts, and the server then claims the job.
    paused_code = "import ordoq_django; ordoq_django.pause()\n" + code
    assert "Welcome" not in run_command(python, "manage.py", "shell", "-c", paused_code)
    with open(tmp_path / "output", "w") as output:
        command = python, "-u", "manage.py", "runserver", "--noreload", str(find_free_port())
        server = subprocess.Popen(
            command, cwd=tmp_path, env=environment, stdout=output, stderr=output
        )
    try:
        wait_until(lambda: "Welcome, ada@example.com" in (tmp_path / "output").read_text())
    finally:
        server.terminate()
        server.wait()
