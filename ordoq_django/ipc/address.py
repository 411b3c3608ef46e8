"""Socket addresses. A project has one private directory, with one socket per process."""

import hashlib
import os
import re
import socket
import stat
import sys
from contextlib import suppress
from pathlib import Path

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

# Windows has neither Unix sockets nor user ids, so a process there cannot reach its peers.
SUPPORTED = hasattr(socket, "AF_UNIX") and hasattr(os, "geteuid")
HAS_ABSTRACT_SOCKETS = sys.platform == "linux"
# Not TMPDIR or XDG_RUNTIME_DIR, which differ between a service and a login shell.
DEFAULT_BASE = Path("/tmp")
SOCKET_NAME = re.compile(r"([0-9]{1,10})-[0-9a-f]{6}")


def compute_project_key() -> str:
    """Return a key that is stable across releases and unique to the deployment."""
    secret = ""
    with suppress(ImproperlyConfigured):
        secret = str(settings.SECRET_KEY)
    database = settings.DATABASES.get("default", {})
    name = str(database.get("NAME") or "")
    base = str(getattr(settings, "BASE_DIR", ""))
    name = name.removeprefix(base)  # An SQLite file's absolute path can change with each release.
    components: tuple[object, ...] = (
        getattr(settings, "SETTINGS_MODULE", None),
        secret,
        sorted(map(str, settings.ALLOWED_HOSTS)),
        [str(database.get(key) or "") for key in ("HOST", "PORT")],
        name,
    )
    if settings.DEBUG:  # In development, each checkout is a separate project.
        components += (base or _get_settings_file(),)
    return hashlib.sha256(repr(components).encode()).hexdigest()[:12]


def _get_settings_file() -> object:
    return getattr(
        sys.modules.get(getattr(settings, "SETTINGS_MODULE", None) or ""), "__file__", None
    )


def get_socket_directory(base: Path | None) -> Path:
    return (base or DEFAULT_BASE) / f"ordoq-{os.geteuid()}-{compute_project_key()}"


def is_private(directory: Path) -> bool:
    """Return True if `directory` is not a symlink and only the uid in its name can access it."""
    try:
        file_stat = directory.lstat()
    except OSError:
        return False
    return (
        stat.S_ISDIR(file_stat.st_mode)
        and directory.name.startswith(f"ordoq-{file_stat.st_uid}-")
        and not file_stat.st_mode & 0o077
    )


def create_private_directory(directory: Path) -> None:
    directory.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        directory.mkdir(0o700)
    if not is_private(directory):
        raise PermissionError(f"{directory} must be a directory that only this user can access")


def list_sockets(base: Path | None, *, of_all_users: bool = False) -> list[Path]:
    if not SUPPORTED:
        return []
    directories = [get_socket_directory(base)]
    if of_all_users and os.geteuid() == 0:
        directories = list(directories[0].parent.glob(f"ordoq-*-{compute_project_key()}"))
    return [
        path
        for directory in directories
        if is_private(directory)
        for path in directory.glob("*-*")
        if SOCKET_NAME.fullmatch(path.name)
    ]


# Linux's abstract sockets have no file that a /tmp cleaner could remove. Any user can connect to
# one, so it carries no messages: a connection only makes the process recreate its socket files.


def _get_abstract_socket_prefix(base: Path | None) -> str:
    project_path = os.fsencode((base or DEFAULT_BASE) / compute_project_key())
    return f"ordoq-{hashlib.sha256(project_path).hexdigest()[:16]}-"


def get_abstract_socket_name(base: Path | None, origin: str) -> str | None:
    return f"\0{_get_abstract_socket_prefix(base)}{origin}" if HAS_ABSTRACT_SOCKETS else None


def list_abstract_socket_origins(base: Path | None) -> set[str]:
    with suppress(OSError):
        listing = Path("/proc/net/unix").read_text(errors="replace")
        return set(
            re.findall(rf" @{_get_abstract_socket_prefix(base)}(\S+)$", listing, re.MULTILINE)
        )
    return set()
