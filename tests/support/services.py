"""Temporary database and Redis servers on loopback. A missing program fails the test."""

import contextlib
import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
from pathlib import Path

lazy import psycopg
lazy import pymysql

from tests.support import TEST_TIMEOUT, wait_until


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def find_program(name):
    paths = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    path = paths[-1] if paths else shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    assert path, f"The slow tests need {name}. See docs/contributing.md."
    return str(path)


def run_query(database, sql):
    """Run `sql` in autocommit on a `DATABASES` entry, and return its rows as dicts."""
    if "sqlite" in database["ENGINE"]:
        connection = sqlite3.connect(database["NAME"], timeout=TEST_TIMEOUT, autocommit=True)
    else:
        options = {name.lower(): database[name] for name in ("HOST", "PORT", "USER")}
        if "mysql" in database["ENGINE"]:
            connection = pymysql.connect(**options, database=database["NAME"], autocommit=True)
        else:
            connection = psycopg.connect(**options, dbname=database["NAME"], autocommit=True)
    with contextlib.closing(connection):
        cursor = connection.cursor()
        cursor.execute(sql)
        names = [column[0] for column in cursor.description or ()]
        return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()] if names else []


class Postgres:
    def __init__(self, password=""):
        self.port, self._password = find_free_port(), password
        self._directory = Path(tempfile.mkdtemp(prefix="ordoq-postgres-"))
        self._user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL cannot run as root.
        self._database_count = 0
        if self._user:
            shutil.chown(self._directory, self._user)

    def __enter__(self):
        (self._directory / "password").write_text(self._password)
        auth = ["--auth=scram-sha-256", "--pwfile=password"] if self._password else ["--auth=trust"]
        self._run_program("initdb", "--username=ordoq", *auth, "--no-sync", "--encoding=UTF8")
        self.run_pg_ctl("start")
        return self

    def __exit__(self, *_):
        self.run_pg_ctl("stop", "--mode=immediate")
        shutil.rmtree(self._directory)

    def _run_program(self, name, *args):
        subprocess.run(
            [find_program(name), "-D", "data", *args],
            cwd=self._directory,
            user=self._user,
            check=True,
            stdout=subprocess.DEVNULL,
        )

    def run_pg_ctl(self, *args):
        options = f"-p {self.port} -h 127.0.0.1 -k '' -c fsync=off"
        self._run_program("pg_ctl", "--wait", "--log=log", "-o", options, *args)

    def stop(self):
        self.run_pg_ctl("stop", "--mode=fast")

    def start(self):
        self.run_pg_ctl("start")

    def query(self, sql, *params, database="postgres"):
        address = {"host": "127.0.0.1", "port": self.port, "user": "ordoq", "dbname": database}
        with psycopg.connect(**address, password=self._password, autocommit=True) as connection:
            cursor = connection.execute(sql, params or None)
            return cursor.fetchall() if cursor.description else None

    def create_database(self):
        """Create a database and return its `DATABASES` entry."""
        self._database_count += 1
        name = f"db{self._database_count}"
        self.query(f"CREATE DATABASE {name}")
        return {
            "ENGINE": "django.db.backends.postgresql",
            "HOST": "127.0.0.1",
            "PORT": self.port,
            "USER": "ordoq",
            "PASSWORD": self._password,
            "NAME": name,
        }

    def list_sessions(self, database):
        return self.query("SELECT state, query FROM pg_stat_activity WHERE datname = %s", database)


class MariaDB:
    def __init__(self):
        self.port = find_free_port()
        self._directory = Path(tempfile.mkdtemp(prefix="ordoq-mariadb-"))
        self._options = ["--no-defaults", f"--datadir={self._directory}/data"]
        self._options += ["--innodb-log-file-size=16M"]
        if os.geteuid() == 0:
            self._options.append("--user=root")
        self._database_count = 0

    def __enter__(self):
        command = [find_program("mariadb-install-db"), *self._options, "--skip-test-db"]
        subprocess.run(command, check=True, capture_output=True)
        self.start()
        return self

    def __exit__(self, *_):
        self._server.kill()
        self._server.wait()
        shutil.rmtree(self._directory)

    def start(self):
        options = [f"--port={self.port}", "--bind-address=127.0.0.1", "--skip-grant-tables"]
        options += [f"--socket={self._directory}/socket", "--innodb-flush-log-at-trx-commit=2"]
        command = [find_program("mariadbd"), *self._options, *options]
        self._server = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        wait_until(lambda: is_listening(self.port), "MariaDB")

    def stop(self):
        self._server.terminate()
        self._server.wait()

    def create_database(self):
        """Create a database and return its `DATABASES` entry."""
        self._database_count += 1
        name = f"db{self._database_count}"
        with pymysql.connect(host="127.0.0.1", port=self.port, user="root") as connection:
            connection.query(f"CREATE DATABASE {name} CHARACTER SET utf8mb4")
        address = {"HOST": "127.0.0.1", "PORT": self.port, "USER": "root", "NAME": name}
        return {"ENGINE": "django.db.backends.mysql", **address}


@contextlib.contextmanager
def run_pgbouncer(database, mode="transaction"):
    """Run PgBouncer in front of `database`, and yield a `DATABASES` entry that uses it."""
    port, user = find_free_port(), "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory(prefix="ordoq-pgbouncer-") as directory:
        os.chmod(directory, 0o755)
        Path(directory, "ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={database['PORT']} user=ordoq\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = {mode}\ndefault_pool_size = 2\n"
        )
        command = [find_program("pgbouncer"), "--quiet", f"{directory}/ini"]
        with subprocess.Popen(command, user=user) as server:
            try:
                wait_until(lambda: is_listening(port), "pgbouncer")
                yield database | {"PORT": port, "DISABLE_SERVER_SIDE_CURSORS": True}
            finally:
                server.kill()


@contextlib.contextmanager
def run_redis_server():
    port = find_free_port()
    command = [
        find_program("redis-server"),
        "--port",
        str(port),
        "--bind",
        "127.0.0.1",
        "--save",
        "",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: is_listening(port), "Redis")
            yield port
        finally:
            server.kill()
