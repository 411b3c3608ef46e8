"""The client side of the IPC channel."""

import errno
import os
import selectors
import socket
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from . import process_index
from .messages import MAX_REPLY, Message, decode, encode

_REPAIR_TIMEOUT = 0.3


class Client:
    def __init__(self) -> None:
        # Connections whose request timed out. The peer counts as unresponsive until it replies or
        # closes the connection, so that later requests do not each wait for the timeout.
        self._unanswered: dict[Path, socket.socket] = {}

    def send_request(
        self, paths: Iterable[Path], request: Message, timeout: float
    ) -> dict[Path, Message | None]:
        """Send `request` to all `paths` concurrently. A live peer that times out maps to None."""
        data = encode({**request, "expires": time.time() + timeout})
        unresponsive = self._find_unresponsive_paths()
        replies: dict[Path, Message | None] = {}
        pending: dict[socket.socket, Path] = {}
        with ExitStack() as stack:
            for path in paths:
                connection = stack.enter_context(_create_socket())
                error_number = (
                    errno.EAGAIN
                    if path in unresponsive
                    else _connect_and_send(connection, str(path), data)
                )
                if not error_number:
                    pending[connection] = path
                # EAGAIN, or ECONNREFUSED on macOS, means that a live peer's listen backlog is full.
                if error_number in (0, errno.EAGAIN) or (
                    error_number == errno.ECONNREFUSED and _check_alive_or_unlink(path)
                ):
                    replies[path] = None
            received = _receive_replies(pending, timeout)
            for connection, path in pending.items():
                if connection in received:
                    replies[path] = decode(received[connection])
                elif (
                    self._unanswered.setdefault(path, duplicate := connection.dup())
                    is not duplicate
                ):
                    duplicate.close()
        return replies

    def _find_unresponsive_paths(self) -> set[Path]:
        for path, connection in self._unanswered.copy().items():
            try:
                connection.recv(1)
            except BlockingIOError:
                continue
            except OSError:
                pass
            self._unanswered.pop(path, None)
            connection.close()
        return set(self._unanswered)


def request_socket_repair(names: Iterable[str]) -> None:
    """Make the peers at the abstract sockets `names` recreate their files, and wait for them."""
    with ExitStack() as stack:
        connections = {stack.enter_context(_create_socket()): name for name in names}
        connected = [sock for sock, name in connections.items() if not sock.connect_ex(name)]
        _receive_replies(connected, _REPAIR_TIMEOUT)


def remove_stale_sockets(paths: Iterable[Path]) -> None:
    """Remove the sockets of processes that were killed."""
    for path in paths:
        with _create_socket() as probe:
            if probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                _check_alive_or_unlink(path)


def _check_alive_or_unlink(path: Path) -> bool:
    """Return True if the process of a non-listening socket is alive. Otherwise unlink `path`."""
    if path.name in process_index.list_live_origins(path.parent):
        return True
    with suppress(OSError):
        if path.lstat().st_uid == os.geteuid():
            path.unlink()
    return False


def _create_socket() -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.setblocking(False)
    return connection


def _connect_and_send(connection: socket.socket, name: str, data: bytes) -> int:
    """Return the `errno` value on failure, or 0 on success."""
    try:
        connection.connect(name)
        connection.sendall(data)
    except OSError as error:
        return error.errno or errno.EINVAL
    return 0


def _receive_replies(
    connections: Iterable[socket.socket], timeout: float
) -> dict[socket.socket, bytearray]:
    """Return the bytes received on each connection whose reply ended within `timeout`."""
    deadline = time.monotonic() + timeout
    finished = {}
    with selectors.DefaultSelector() as selector:
        for connection in connections:
            selector.register(connection, selectors.EVENT_READ, (connection, bytearray()))
        while selector.get_map() and (remaining_seconds := deadline - time.monotonic()) > 0:
            for key, _ in selector.select(remaining_seconds):
                connection, received = key.data
                chunk = b""
                with suppress(OSError):
                    chunk = connection.recv(1 << 20)
                received += chunk
                if not chunk or chunk.endswith(b"\n") or len(received) > MAX_REPLY:
                    selector.unregister(connection)
                    finished[connection] = received
    return finished
