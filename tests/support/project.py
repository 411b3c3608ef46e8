"""Runs `tests.project` in subprocesses."""

import contextlib
import functools
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import textwrap
import urllib.parse
import urllib.request
from pathlib import Path

from ordoq_django.telemetry.dispatcher import _LEVELS as EVENT_LEVELS
from tests.support import TEST_TIMEOUT, wait_until
from tests.support.services import find_free_port, is_listening, run_query

ROOT = Path(__file__).parents[2]
WSGI, ASGI = "tests.project.wsgi:application", "tests.project.asgi:application"
GUNICORN = "gunicorn --no-control-socket -b 127.0.0.1:{port}"

_PRELUDE = """\
import django
django.setup()
import ordoq_django as ordoq
from tests.project import tasks
"""
_proxyless_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class SubprocessProject:
    def __init__(self, directory):
        self.directory = directory
        self.port = None
        self.settings = {}
        self.environment = os.environ | {
            "PROJECT_DIRECTORY": str(directory),
            "DJANGO_SETTINGS_MODULE": "tests.project.settings",
            "PYTHONPATH": os.pathsep.join((str(ROOT), str(directory))),
            "PYTHONUNBUFFERED": "1",
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "COLUMNS": "80",
        }
        self._children = []
        self.copy_file("manage.py", "manage.py")
        self.configure()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for child in self._children:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        print(self.output[-5000:], self.log[-3000:], sep="\n")  # pytest shows this on failure.

    # Files

    def write(self, name, text=""):
        (self.directory / name).write_text(textwrap.dedent(text))

    def read(self, name):
        path = self.directory / name
        return path.read_text() if path.exists() else ""

    def add_to_path(self, directory):
        self.environment["PYTHONPATH"] += f"{os.pathsep}{directory}"

    def configure(self, **settings):
        self.settings |= settings
        self.write("settings.json", json.dumps(self.settings))

    def set_store_intervals(self, **intervals):
        """Override fields of `StoreIntervals`, so that a test need not wait for the defaults."""
        self.configure(_ORDOQ_STORE_INTERVALS=intervals)

    @property
    def log(self):
        return self.read("log")

    @property
    def output(self):
        return self.read("output")

    @property
    def execution_log(self):
        return self.read("execution_log").splitlines()

    @property
    def completed_labels(self):
        return sorted(line.split()[1] for line in self.execution_log if line.startswith("ran "))

    def get_logged_ids(self, event):
        return re.findall(rf"^{event} id=(\S+)", self.log, re.MULTILINE)

    def assert_not_logged(self, event):
        """Fail if `event` was logged, is not an event name, or the project writes no log."""
        assert event in EVENT_LEVELS, f"{event!r} is not an event name."
        logged_events = re.findall(r"^[a-z_]+\.[a-z_]+", self.log, re.MULTILINE)
        assert "queue.started" in logged_events, "The project does not write its log."
        assert event not in logged_events

    def wait_for_text(self, text):
        wait_until(lambda: text in self.read("execution_log") + self.log + self.output, repr(text))

    # Processes

    def run(self, *command, status=0, **options):
        options = {"cwd": self.directory, "env": self.environment} | options
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=TEST_TIMEOUT * 5, **options
        )
        assert status is None or result.returncode == status, result.stdout + result.stderr
        return result

    def manage(self, *args, **options):
        return self.run(sys.executable, str(self.directory / "manage.py"), *args, **options)

    def migrate(self):
        """Create the tables. With the default apps on SQLite, copy a migrated database."""
        if self.settings.keys() & {"DATABASES", "INSTALLED_APPS"} or not self.uses_test_settings:
            self.manage("migrate", "--run-syncdb")
        else:
            (self.directory / "db.sqlite3").write_bytes(_build_sqlite_template())
        self.write("log")

    @property
    def uses_test_settings(self):
        return self.environment.get("DJANGO_SETTINGS_MODULE") == "tests.project.settings"

    def query(self, sql):
        """Run `sql` on the default database from this process, and return its rows as dicts."""
        sqlite = {"ENGINE": "sqlite3", "NAME": self.directory / "db.sqlite3"}
        return run_query(self.settings.get("DATABASES", {}).get("default", sqlite), sql)

    def get_status(self, **options):
        return json.loads(self.manage("ordoq_status", "--json", **options).stdout)

    def _write_script(self, code):
        name = f"script{len(list(self.directory.glob('script*')))}.py"
        self.write(name, _PRELUDE + textwrap.dedent(code))
        return sys.executable, name

    def run_script(self, code, **options):
        return self.run(*self._write_script(code), **options)

    def start_script(self, code, **options):
        return self.start(*self._write_script(code), **options)

    def run_scenario(self, name, *args, **options):
        """Call the function `name`, as "module.function" in `tests.scenarios`, in a new process."""
        return self.run_script(_build_scenario_call(name, args), **options)

    def start_scenario(self, name, *args, **options):
        return self.start_script(_build_scenario_call(name, args), **options)

    def copy_file(self, source, name):
        """Copy `source`, a path in `tests/scenarios`, to `name` in the project."""
        (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        self.write(name, (ROOT / "tests/scenarios" / source).read_text())

    def start(self, *command, **options):
        with open(self.directory / "output", "a") as output:
            child = subprocess.Popen(
                command,
                **{"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output} | options,
                cwd=self.directory,
                env=self.environment,
                start_new_session=True,
                # Restore SIGINT, which a shell's background jobs and their children ignore.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self._children.append(child)
        return child

    def serve(self, command, path="/"):
        self.port = find_free_port()
        arguments = command.split() if isinstance(command, str) else command
        server = self.start(*(argument.format(port=self.port) for argument in arguments))
        wait_until(lambda: server.poll() is not None or is_listening(self.port), "the server")
        if path is not None:
            self.get(path)
        return server

    # HTTP

    def get(self, path, **headers):
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", headers=headers)
        with _proxyless_opener.open(request, timeout=TEST_TIMEOUT * 2) as response:
            return response.read().decode()

    def enqueue(self, task, *labels, hold=None, options=None, **kwargs):
        """Request a view that waits for the file `hold`, then enqueues one job per label."""
        parameters = {"task": task, "labels": labels, "hold": hold, "options": options or {}}
        query = urllib.parse.urlencode({"parameters": json.dumps(parameters | {"kwargs": kwargs})})
        return json.loads(self.get(f"/enqueue?{query}"))


def _build_scenario_call(name, args):
    module, function = name.rsplit(".", 1)
    return f"from tests.scenarios.{module} import {function}\n{function}(*{args!r})"


@functools.cache
def _build_sqlite_template():
    with create_project() as project:
        project.manage("migrate", "--run-syncdb")
        return (project.directory / "db.sqlite3").read_bytes()


@contextlib.contextmanager
def create_project():
    # pytest's `tmp_path` is too long, because a socket path is limited to about 100 bytes.
    with (
        tempfile.TemporaryDirectory(prefix="ordoq-") as directory,
        SubprocessProject(Path(directory)) as project,
    ):
        yield project


def has_exited(pid):
    """Return True if the process `pid` no longer exists or is a zombie."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] in (b"", b"Z")
