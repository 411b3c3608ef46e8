"""Lets requests and jobs write to one SQLite file concurrently."""

from .._internals import db

_BUSY_TIMEOUT_MS = 20_000


def configure_connection(connection: db.Connection) -> None:
    """Set SQLite defaults on a new connection of any thread. Explicit `OPTIONS` take precedence."""
    driver_connection = db.get_driver_connection(connection)
    if connection.vendor != "sqlite" or driver_connection is None or db.is_in_memory(connection):
        return
    options = connection.settings_dict["OPTIONS"]
    # A deferred transaction fails immediately if it cannot upgrade its read lock to a write lock.
    if "transaction_mode" not in options and _is_primary_alias(connection):
        db.default_to_immediate_transactions(connection)
    if "timeout" not in options and "busy_timeout" not in options.get("init_command", ""):
        driver_connection.execute(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT_MS}")


def _is_primary_alias(connection: db.Connection) -> bool:
    """Return True for only one alias per database file. A thread with immediate transactions on two
    aliases of one file would deadlock."""
    name = str(connection.settings_dict["NAME"])
    aliases = [
        alias
        for alias, settings in db.get_database_settings().items()
        if str(settings["NAME"]) == name
    ]
    return connection.alias == ("default" if "default" in aliases else next(iter(aliases), None))
