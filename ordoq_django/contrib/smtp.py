"""Sends mail through Django's SMTP backend, and reuses a connection for consecutive messages."""

import atexit
import copy
import smtplib
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

from django.core.mail import EmailMessage

from .._internals.python import watch_smtp_writes
from ..core.current import remaining, touch
from ..core.forks import PerProcess
from ..core.retries import Fail
from ..core.threads import start_thread

type Rejections = Mapping[str, tuple[int, bytes]]  # The server's reply, by recipient.

_IDLE_TIMEOUT = 0.5  # How long an idle connection stays open, in seconds.
_QUIT_TIMEOUT = 1.0
DATA_REPLY_TIMEOUT = 600.0  # From RFC 5321. A shorter timeout risks a duplicate delivery.


class Envelope(NamedTuple):
    sender: str
    recipients: list[str]
    data: bytes


def render_envelopes(backend: Any, message: EmailMessage) -> list[Envelope]:
    """Return the envelopes that `backend` would send. Raise its errors for an invalid message."""
    envelopes = []

    def record_envelope(
        sender: str, recipients: list[str], data: bytes | str, *_: Any, **__: Any
    ) -> None:
        data = data.encode() if isinstance(data, str) else data
        envelopes.append(Envelope(sender, list(recipients), data))

    proxy = copy.copy(backend)
    proxy.connection, proxy.open = SimpleNamespace(sendmail=record_envelope), lambda: False
    proxy.send_messages([message])
    return envelopes


class _SmtpConnection:
    """Wraps an SMTP backend instance and its open connection."""

    def __init__(self, key: object, backend: Any) -> None:
        self.key = key
        self.last_used_at = 0.0
        self._backend = backend
        self._has_configured_timeout = backend.timeout is not None
        self._has_sent_body = False

    def send(self, envelope: Envelope) -> Rejections:
        backend, self._has_sent_body = self._backend, False
        if not self._has_configured_timeout:  # By default, `smtplib` has no timeout.
            backend.timeout = remaining() or 10.0
        if backend.open():
            self._watch_for_body(backend.connection)
        backend.connection.sock.settimeout(backend.timeout)
        try:
            rejections: Rejections = backend.connection.sendmail(*envelope)
        except smtplib.SMTPRecipientsRefused as error:
            # After a 421 reply, `smtplib` does not try the remaining recipients.
            return dict.fromkeys(envelope.recipients, (421, b"")) | error.recipients
        except smtplib.SMTPServerDisconnected as error:
            if self._has_sent_body:
                raise Fail(
                    "The SMTP server received the mail, but disconnected without confirming it."
                ) from error
            raise
        return rejections

    def _watch_for_body(self, connection: Any) -> None:
        def send_and_track_body(send: Callable[[bytes | str], None], data: bytes | str) -> None:
            is_body = isinstance(data, bytes) and data.endswith(b"\r\n.\r\n")
            if is_body:
                touch(DATA_REPLY_TIMEOUT)  # Raises if the attempt has already ended.
                if not self._has_configured_timeout:
                    connection.sock.settimeout((remaining() or DATA_REPLY_TIMEOUT) * 0.98)
            send(data)
            self._has_sent_body |= is_body

        watch_smtp_writes(connection, send_and_track_body)

    @property
    def is_open(self) -> bool:
        return getattr(self._backend.connection, "sock", None) is not None

    def close(self, *, send_quit: bool = True) -> None:
        """Close the connection. Errors are suppressed, as they cannot affect the mail's outcome."""
        connection = self._backend.connection
        with suppress(Exception):
            connection.sock.settimeout(_QUIT_TIMEOUT) if send_quit else connection.close()
        with suppress(Exception):
            self._backend.close()
        if connection is not None:
            connection.close()
            vars(connection).pop("send", None)


class SmtpConnectionPool:
    def __init__(self) -> None:
        # Also held while closing a connection, so that no other one is opened in the meantime.
        self._lock = threading.Lock()
        self._idle: list[_SmtpConnection] = []
        self._has_cleanup_thread = False

    def send(
        self, key: object, backend: Any, envelope: Envelope, *, keep_alive: bool
    ) -> Rejections:
        """Return the rejected recipients. Backends with an equal `key` share connections."""
        with self._lock:
            self._close_idle_connections(except_key=key)
            connection = self._idle.pop() if self._idle else _SmtpConnection(key, backend)
        was_open = connection.is_open
        try:
            rejections = connection.send(envelope)
        except BaseException as error:
            connection.close(send_quit=isinstance(error, smtplib.SMTPResponseException))
            is_disconnected = isinstance(error, smtplib.SMTPServerDisconnected)
            if was_open and (is_disconnected or getattr(error, "smtp_code", None) == 421):
                # Servers limit the messages per connection, so retry on another connection.
                return self.send(key, backend, envelope, keep_alive=keep_alive)
            raise
        if not (keep_alive and connection.is_open and self._return_to_pool(connection)):
            connection.close()
        return rejections

    def _return_to_pool(self, connection: _SmtpConnection) -> bool:
        with self._lock, suppress(RuntimeError):  # No thread could be started.
            if not self._has_cleanup_thread:
                start_thread("ordoq-smtp", self._close_when_idle)
                self._has_cleanup_thread = True
            connection.last_used_at = time.monotonic()
            self._idle.append(connection)
            return True
        return False

    def _close_when_idle(self) -> None:
        while True:
            time.sleep(_IDLE_TIMEOUT)
            with self._lock:
                if all(
                    time.monotonic() - connection.last_used_at >= _IDLE_TIMEOUT
                    for connection in self._idle
                ):
                    self._close_idle_connections()
                    self._has_cleanup_thread = False
                    return

    def _close_idle_connections(self, except_key: object = None) -> None:
        for connection in [idle for idle in self._idle if idle.key != except_key]:
            self._idle.remove(connection)
            connection.close()

    def close(self) -> None:
        with self._lock:
            self._close_idle_connections()


connection_pool = PerProcess(SmtpConnectionPool)
atexit.register(lambda: connection_pool.get().close())
