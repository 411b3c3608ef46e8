"""The server side of the IPC channel. Its thread blocks until a client connects."""

import os
import selectors
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import ClassVar

from ..core.threads import start_thread
from . import address
from .messages import MAX_REQUEST, Message, decode, encode
from .process_index import ProcessIndexLock

_MAX_CLIENTS = 32
_CLIENT_TIMEOUT = 2.0
_STOP, _REPAIR = b"s", b"m"


def _create_listener(name: str) -> socket.socket:
    with ExitStack() as stack:
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(name)
        listener.listen(128)
        listener.setblocking(False)
        stack.pop_all()
    return listener


class Server:
    _open_servers: ClassVar[set[Server]] = set()

    def __init__(
        self, base: Path | None, origin: str, handler: Callable[[Message], Message]
    ) -> None:
        self._directory = address.get_socket_directory(base)
        self._path = self._directory / origin
        self._handler = handler
        self._client_buffers: dict[socket.socket, bytearray] = {}  # Oldest first.
        with ExitStack() as stack:
            address.create_private_directory(self._directory)
            # Lock before binding, or a peer could remove the socket as stale.
            self.index_lock = ProcessIndexLock(self._directory, origin)
            stack.callback(lambda: self.index_lock.close())
            self._listener = _create_listener(str(self._path))
            stack.callback(lambda: self._listener.close())
            sender, receiver = socket.socketpair()
            self._command_sender = stack.enter_context(sender)
            self._command_receiver = stack.enter_context(receiver)
            self._command_sender.setblocking(False)
            self._abstract_socket = None
            if name := address.get_abstract_socket_name(base, origin):
                self._abstract_socket = stack.enter_context(_create_listener(name))
            self._files = stack.pop_all()
        Server._open_servers.add(self)
        try:
            self.thread = start_thread("ordoq-channel", self._serve_clients)
        except RuntimeError:
            self._release_resources()
            raise

    def schedule_socket_repair(self) -> None:
        with suppress(OSError):
            self._command_sender.send(_REPAIR)

    def close(self) -> None:
        with suppress(OSError):
            self._command_sender.send(_STOP)
        with suppress(OSError):
            self._path.unlink()

    @classmethod
    def close_inherited(cls) -> None:
        """Close a forked child's copies of the sockets and locks, which would make a dead parent
        appear alive but unresponsive."""
        while cls._open_servers:
            cls._open_servers.pop()._files.close()  # noqa: SLF001

    def _serve_clients(self) -> None:
        with selectors.DefaultSelector() as selector:
            for file in filter(
                None, (self._listener, self._command_receiver, self._abstract_socket)
            ):
                selector.register(file, selectors.EVENT_READ)
            while True:
                ready = [key.fileobj for key, _ in selector.select()]
                if self._command_receiver in ready and _STOP in self._command_receiver.recv(1024):
                    break
                if self._listener in ready:
                    self._accept_client(selector)
                self._recreate_socket_files(selector)
                if self._abstract_socket is not None and self._abstract_socket in ready:
                    with suppress(OSError):
                        # Closing the connection tells the client that the files exist again.
                        self._abstract_socket.accept()[0].close()
                for client in [client for client in self._client_buffers if client in ready]:
                    if self._read_request(client):
                        self._disconnect_client(client, selector)
            for client in list(self._client_buffers):
                self._disconnect_client(client, selector)
        self._release_resources()

    def _release_resources(self) -> None:
        with suppress(OSError):
            self._path.unlink()
        Server._open_servers.discard(self)
        self._files.close()

    def _recreate_socket_files(self, selector: selectors.BaseSelector) -> None:
        """Recreate the lock file and the socket file if a /tmp cleaner has removed them."""
        with suppress(OSError):
            if not self.index_lock.is_intact():
                address.create_private_directory(self._directory)
                previous_lock = self.index_lock
                self.index_lock = ProcessIndexLock(self._directory, self._path.name)
                previous_lock.close()
            if not os.path.lexists(self._path):
                listener = _create_listener(str(self._path))
                selector.register(listener, selectors.EVENT_READ)
                selector.unregister(self._listener)
                self._listener.close()
                self._listener = listener

    def _accept_client(self, selector: selectors.BaseSelector) -> None:
        # Evict the oldest client, so that idle clients cannot use up the limit.
        if len(self._client_buffers) >= _MAX_CLIENTS:
            self._disconnect_client(next(iter(self._client_buffers)), selector)
        try:
            client, _ = self._listener.accept()
        except BlockingIOError:
            return
        except OSError:
            # Out of file descriptors. The listener stays readable, so sleep to avoid a busy loop.
            time.sleep(0.1)
            return
        client.settimeout(_CLIENT_TIMEOUT)
        self._client_buffers[client] = bytearray()
        selector.register(client, selectors.EVENT_READ)

    def _disconnect_client(self, client: socket.socket, selector: selectors.BaseSelector) -> None:
        del self._client_buffers[client]
        selector.unregister(client)
        client.close()

    def _read_request(self, client: socket.socket) -> bool:
        """Read from `client`, and reply once the request is complete. Return True to disconnect."""
        received = self._client_buffers[client]
        with suppress(OSError):
            chunk = client.recv(MAX_REQUEST)
            received += chunk
            if len(received) > MAX_REQUEST:
                return True
            if chunk and not received.endswith(b"\n"):
                return False
            request = decode(received)
            expires = request and request.get("expires")
            # A process that was unresponsive must not run a request whose client has timed out.
            if request and isinstance(expires, (int, float)) and time.time() <= expires:
                client.sendall(encode(self._handler(request)))
        return True
