"""Write the fixtures of a release. Run it in a checkout whose package is that release.

python -m tests.compatibility.write_fixtures COMMIT
"""

import json
import signal
import sys

from tests.compatibility import FIXTURES
from tests.compatibility.dumps import dump_database, get_vendor
from tests.compatibility.shop import SETTINGS
from tests.compatibility.sockets import exchange_messages
from tests.support import wait_until
from tests.support.project import create_project
from tests.support.services import MariaDB, Postgres
from tests.support.store import fetch_job_states, use_store

SET_HOSTNAME = "import socket; socket.gethostname = lambda: 'web1.example.com'"
SCRIPT = """
import json
from tests.compatibility.shop import scenarios
print(json.dumps(scenarios.{}()))
"""


def build_database_dump(database):
    with create_project() as project:
        project.configure(**SETTINGS, ON_READY=SET_HOSTNAME)
        use_store(project, database)
        worker = project.start("python", "manage.py", "ordoq_worker")
        wait_until(lambda: "succeeded" in fetch_job_states(project))
        worker.terminate()
        worker.wait()
        project.run_script(SCRIPT.format("store_terminal_jobs"))
        project.run_script(SCRIPT.format("store_waiting_jobs"))
        project.run_script(SCRIPT.format("store_running_job_and_die"), status=-signal.SIGKILL)
        project.manage("ordoq_control", "pause", "reports")
        return dump_database(project, database)


def build_forwarded_jobs():
    with create_project() as project:
        project.configure(
            TASKS=SETTINGS["TASKS"]
            | {"db": {"BACKEND": "tests.support.task_backends.FakeExternalBackend"}},
            ORDOQ_PRESETS={"durable": {"backend": "db"}},
        )
        return json.loads(project.run_script(SCRIPT.format("forward_jobs")).stdout)


def main(commit):
    directory = FIXTURES / commit
    directory.mkdir()
    with Postgres() as postgres, MariaDB() as mariadb:
        for database in (None, postgres.create_database(), mariadb.create_database()):
            (directory / f"{get_vendor(database)}.sql").write_text(build_database_dump(database))
    with create_project() as project:
        messages = exchange_messages(project)
    for name, data in {
        "forwarded_jobs": build_forwarded_jobs(),
        "socket_messages": messages,
    }.items():
        (directory / f"{name}.json").write_text(json.dumps(data, indent=2) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
