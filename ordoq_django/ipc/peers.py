"""Sends requests to the project's processes on this host, including this one, and serves theirs."""

import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from ..config.resolution import Config
from ..core.errors import InvalidJob, JobNotFound, OrdoqError, SourceUnavailable
from ..core.ids import parse_pid, parse_process_id
from ..core.queue import Queue
from ..execution import connections
from ..telemetry.dispatcher import EventDispatcher, call_suppressing_errors
from . import address, client
from .messages import Message
from .server import Server

# Short enough that a status report takes under a second despite an unresponsive process.
STATUS_TIMEOUT = 0.8
REQUEST_TIMEOUT = 2.0
# Shorter than `REQUEST_TIMEOUT`, because a view blocks on a lookup.
LOOKUP_TIMEOUT = 1.0
_REPAIR_INTERVAL = 5.0

_ERRORS_BY_CODE = {JobNotFound.code: JobNotFound, InvalidJob.code: InvalidJob}

# The arguments after the first are the request's operation and target.
type RequestHandler = Callable[[Peers, str, str | None], Message]


def _parse_reply(reply: Message | None, timeout: float) -> Message | OrdoqError:
    if reply is None:
        return SourceUnavailable(f"The process did not respond within {timeout:g}s.")
    if "refused" in reply:
        return _ERRORS_BY_CODE.get(reply["refused"], SourceUnavailable)(reply["why"])
    return reply


class Peers:
    config: Config

    def __init__(self, queue: Queue, dispatcher: EventDispatcher, handler: RequestHandler) -> None:
        self.queue = queue
        self.dispatcher = dispatcher
        self._handler = handler
        self._server: Server | None = None
        self._client = client.Client()
        self._repaired_at = time.monotonic()
        self._is_unavailable = not address.SUPPORTED
        self._serves_requests = False

    # Server side

    @property
    def process_index(self) -> int:
        return self._server.index_lock.index if self._server else 0

    def listen(self) -> None:
        if self._server is not None or self._is_unavailable:
            return
        base = self.config.runtime_dir
        try:
            client.remove_stale_sockets(address.list_sockets(base))
            self._server = Server(base, self.queue.ids.origin, self._handle_request)
        except (OSError, RuntimeError) as error:
            self._is_unavailable = True
            self.dispatcher.dispatch_queue_event(
                "channel.unavailable",
                error=str(error),
                advice="Jobs run as usual, but ordoq_status and lookup() cannot see this process. "
                "Set ORDOQ_RUNTIME_DIR to a short, writable path.",
            )

    def record_request(self) -> None:
        self._serves_requests = True
        # Without abstract sockets no peer can request a repair, so HTTP requests trigger it.
        if (
            not address.HAS_ABSTRACT_SOCKETS
            and time.monotonic() - self._repaired_at > _REPAIR_INTERVAL
        ):
            self._repaired_at = time.monotonic()
            if self._server is not None:
                self._server.schedule_socket_repair()

    def close(self) -> list[threading.Thread]:
        server, self._server = self._server, None
        if server is None:
            return []
        server.close()
        return [server.thread]

    def _handle_request(self, request: Message) -> Message:
        operation, target = request.get("operation"), request.get("target")
        try:
            if not (isinstance(operation, str) and isinstance(target, str | None)):
                raise InvalidJob("The request is malformed.")
            return self._handler(self, operation, target)
        except Exception as error:  # No request may terminate the server thread.
            return {"refused": getattr(error, "code", "error"), "why": str(error)}
        finally:
            if self._server and threading.current_thread() is self._server.thread:
                # A signal receiver may have used the database.
                call_suppressing_errors(connections.reset_connections)

    # Client side

    def send_to_all(
        self, operation: str, target: str | None = None, *, of_all_users: bool = False
    ) -> list[tuple[int, Message | OrdoqError]]:
        """Return the pid of each process, with its reply or its error.

        Pids can repeat, because containers may share the socket directory.
        """
        request = {"operation": operation, "target": target}
        local_origin = self.queue.ids.origin
        paths = [path for path in self._discover_sockets(of_all_users) if path.name != local_origin]
        timeout = STATUS_TIMEOUT if operation == "status" else REQUEST_TIMEOUT
        replies_by_path = self._client.send_request(paths, request, timeout)
        replies = {path.name: reply for path, reply in replies_by_path.items()}
        # A process that only inspects others, such as `ordoq_status`, omits its own empty queue.
        if self._serves_requests or self.queue.has_received_jobs:
            replies[local_origin] = self._handle_request(request)
        sorted_origins = sorted(replies, key=lambda origin: (parse_pid(origin), origin))
        return [
            (parse_pid(origin), _parse_reply(replies[origin], timeout)) for origin in sorted_origins
        ]

    def _discover_sockets(self, of_all_users: bool) -> list[Path]:
        base = self.config.runtime_dir
        paths = address.list_sockets(base, of_all_users=of_all_users)
        missing_origins = address.list_abstract_socket_origins(base) - {path.name for path in paths}
        if missing_origins:
            self._request_socket_repair(missing_origins)
            return address.list_sockets(base, of_all_users=of_all_users)
        return paths

    def _request_socket_repair(self, origins: Iterable[str]) -> None:
        names = [
            address.get_abstract_socket_name(self.config.runtime_dir, origin) for origin in origins
        ]
        client.request_socket_repair(filter(None, names))

    def send_to_issuer(self, operation: str, job_id: str) -> Message:
        """Run `operation` in the process that issued `job_id`. Return its reply, or raise."""
        origin = parse_process_id(job_id)
        if origin is None:
            raise JobNotFound(f"{job_id[:80]!r} is not a job's id.")
        if origin == self.queue.ids.origin:
            return self._handler(self, operation, job_id)
        replies = {}
        if address.SUPPORTED:
            path = address.get_socket_directory(self.config.runtime_dir) / origin
            if not path.exists():
                self._request_socket_repair([origin])
            if address.is_private(path.parent):
                request = {"operation": operation, "target": job_id}
                replies = self._client.send_request([path], request, LOOKUP_TIMEOUT)
        if not replies:
            raise JobNotFound(f"The process of job {job_id} has exited, or is on another host.")
        reply = _parse_reply(replies[path], LOOKUP_TIMEOUT)
        if isinstance(reply, OrdoqError):
            raise reply
        return reply
