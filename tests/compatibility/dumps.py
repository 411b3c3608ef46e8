"""Dumping and restoring a project's database with that database's own tools."""

import contextlib
import re
import sqlite3
import subprocess

from tests.support.services import find_program


def get_vendor(database):
    return database["ENGINE"].rpartition(".")[2] if database else "sqlite3"


def _run_client(name, database, *options, sql=None):
    user_option = "--user" if get_vendor(database) == "mysql" else "--username"
    address = [f"--host={database['HOST']}", f"--port={database['PORT']}"]
    command = [find_program(name), *address, f"{user_option}={database['USER']}", *options]
    return subprocess.check_output([*command, database["NAME"]], input=sql, text=True)


def _connect_sqlite(project):
    return contextlib.closing(sqlite3.connect(project.directory / "db.sqlite3"))


def dump_database(project, database):
    match get_vendor(database):
        case "postgresql":
            dump = _run_client("pg_dump", database, "--no-owner")
            return re.sub(r"(?m)^(--|\\(un)?restrict).*\n|^\n", "", dump)
        case "mysql":
            return _run_client("mariadb-dump", database, "--compact", "--skip-extended-insert")
    with _connect_sqlite(project) as connection:
        return "\n".join(connection.iterdump()) + "\n"


def restore_database(project, database, sql):
    match get_vendor(database):
        case "postgresql":
            _run_client("psql", database, "--set=ON_ERROR_STOP=1", sql=sql)
        case "mysql":
            _run_client("mariadb", database, sql=sql)
        case _:
            with _connect_sqlite(project) as connection:
                connection.executescript(sql)
