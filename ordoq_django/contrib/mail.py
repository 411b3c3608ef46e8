"""A mail backend that stores each message as a job, which sends it with the wrapped backend."""

import copy
import re
import smtplib
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import format_datetime, make_msgid
from typing import Any, NamedTuple

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.mail import DNS_NAME, EmailMessage, EmailMultiAlternatives
from django.core.mail.backends.base import BaseEmailBackend
from django.core.mail.backends.smtp import EmailBackend as SmtpBackend
from django.db import Error, transaction
from django.utils.module_loading import import_string
from django.utils.timezone import get_current_timezone

from .._internals.django import filter_public_mail_options
from ..core.current import current_attempt, current_job, remaining, touch
from ..core.errors import OrdoqError, SerializationError
from ..core.queue import is_in_event_loop
from ..core.retries import Fail, compute_retry_delay
from ..execution import connections
from ..lifecycle import current
from ..task import mark_as_continuation, ordoq_task
from ..telemetry.dispatcher import current_event_task
from ..telemetry.tracebacks import describe_error
from ..transaction_guard import raise_if_transaction_aborts
from . import mail_errors, smtp, stored_mail

_MAX_RETRY_PAYLOAD_SIZE = 1_000_000
_DIRECT_TIMEOUT = 10
_BATCH_SIZE = 1000  # The number of messages per transaction.
_EAGER_RETRIES = 3  # Eager retries run immediately, in the caller.

_ADDRESS = r"[\w+-]+(?:\.[\w+-]+)*@[a-z0-9-]+(?:\.[a-z0-9-]+)*"
_is_plain_address = re.compile(rf"{_ADDRESS}|\w[\w -]{{0,60}} <{_ADDRESS}>", re.A | re.I).fullmatch
_STANDARD_ATTRIBUTES = vars(EmailMultiAlternatives(from_email="-")).keys()


class _Mail(NamedTuple):
    message: EmailMessage
    stored: list[str]  # One serialized mail per job. Empty if `message` must be sent directly.
    is_for_admins: bool


class EmailBackend(BaseEmailBackend):
    """`backend` is the wrapped backend's dotted path. All other options are passed to it."""

    def __init__(
        self, fail_silently: bool = False, *, backend: str | None = None, **options: Any
    ) -> None:
        self.fail_silently = fail_silently
        self.alias = options.get("alias")
        path = backend or current.get_config().email_backend
        if issubclass(backend_class := import_string(path), EmailBackend):
            raise ImproperlyConfigured(
                f"Ordoq's mail backend must wrap another backend, not itself, got {path!r}."
            )
        # `fail_silently` is not passed on, because a suppressed error would not be retried.
        self._wrapped_backend = backend_class(**options)
        public_options = filter_public_mail_options(options).items()
        self._settings = path, {name: value for name, value in public_options if value is not None}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._wrapped_backend, name)

    def open(self) -> Any:
        if self._is_configured():  # Jobs open their own connection.
            return False
        try:
            return self._get_direct_backend().open()
        except Exception:
            if not self.fail_silently:
                raise
            return None

    def close(self) -> None:
        self._wrapped_backend.close()

    def send_messages(self, email_messages: Iterable[EmailMessage]) -> int:
        """Return the number of messages that were enqueued or sent."""
        may_store, count, batch = self._is_configured(), 0, []
        try:
            for message in email_messages:
                if message.recipients():
                    batch.append(self._prepare_mail(message, may_store))
                if len(batch) >= _BATCH_SIZE:
                    full_batch, batch = batch, []
                    count += self._dispatch_batch(full_batch)
        finally:  # Like Django, send the messages that precede an invalid one.
            count += self._dispatch_batch(batch)
        return count

    def _is_configured(self) -> bool:
        """Return True if the options match the settings. Credentials are never stored, so a job can
        only rebuild a backend that the settings define."""
        options = _get_mailer_options(self.alias)
        if options is None:
            return False
        path = options.pop("backend", None) or current.get_config().email_backend
        set_options = {name: value for name, value in options.items() if value is not None}
        return self._settings == (path, set_options)

    # Enqueueing

    def _prepare_mail(self, message: EmailMessage, may_store: bool) -> _Mail:
        is_for_admins = _is_for_admins(message)
        # A queued error report about a mail job could fail and be reported in turn, indefinitely.
        if may_store and not (is_for_admins and _is_in_mail_job()):
            with suppress(SerializationError, RecursionError):
                stored = [stored_mail.dump(mail) for mail in self._validate_and_stamp(message)]
                return _Mail(message, stored, is_for_admins)
        return _Mail(message, [], is_for_admins)

    def _validate_and_stamp(self, message: EmailMessage) -> Iterable[EmailMessage | smtp.Envelope]:
        """Raise the wrapped backend's validation errors, and assign a stable `Message-ID`."""
        wrapped = self._wrapped_backend
        if hasattr(wrapped, "esp_name"):  # An Anymail backend. Its services assign the ids.
            wrapped.build_message_payload(message, wrapped.send_defaults)
            return [message]
        if not _can_defer_rendering(message):
            if isinstance(wrapped, SmtpBackend):
                return smtp.render_envelopes(wrapped, message)
            message.message()
        header_names = {name.lower() for name in message.extra_headers}
        zone = get_current_timezone() if settings.EMAIL_USE_LOCALTIME else UTC
        default_headers = {
            "Date": format_datetime(datetime.now(zone)),
            "Message-ID": make_msgid(domain=str(DNS_NAME)),
        }
        stamped = copy.copy(message)  # Callers may modify `message` and send it again.
        stamped.extra_headers = {
            key: value for key, value in default_headers.items() if key.lower() not in header_names
        }
        stamped.extra_headers |= message.extra_headers
        return [stamped]

    def _dispatch_batch(self, mails: list[_Mail]) -> int:
        direct = [mail for mail in mails if not mail.stored]
        queued = [mail for mail in mails if mail.stored]
        for mail in _enqueue_mails(self.alias, queued) if queued else ():
            databases = connections.get_aliases_awaiting_commit()
            if databases and not mail.is_for_admins:
                _send_on_commit(self.alias, mail, databases[0])
            else:
                direct.append(mail)
        count, raising_messages = len(mails) - len(direct), []
        for mail in direct:
            # Suppress errors in a report to the admins, as there is nowhere to report them.
            if self.fail_silently or mail.is_for_admins:
                with raise_if_transaction_aborts("the mail backend"), suppress(Exception):
                    count += self._get_direct_backend().send_messages([mail.message]) or 0
            else:
                raising_messages.append(mail.message)
        if raising_messages:
            count += self._get_direct_backend().send_messages(raising_messages) or 0
        return count

    def _get_direct_backend(self) -> Any:
        # A `timeout` of None would let the backend block indefinitely.
        if isinstance(self._wrapped_backend, SmtpBackend) and self._wrapped_backend.timeout is None:
            self._wrapped_backend.timeout = remaining() or _DIRECT_TIMEOUT
        return self._wrapped_backend

    # Delivery, inside the job

    def deliver_mail(self, mail: EmailMessage | smtp.Envelope) -> None:
        wrapped = self._wrapped_backend
        if isinstance(mail, EmailMessage) and not isinstance(wrapped, SmtpBackend):
            # This backend does not reveal when the service has the mail, so extend the timeout now.
            touch(smtp.DATA_REPLY_TIMEOUT)
            wrapped.send_messages([mail])
            return
        if not isinstance(wrapped, SmtpBackend):
            raise Fail(
                "The mail was serialized for SMTP. Configure an SMTP backend, and retry the job."
            )
        key = self._settings, id(current.get_config())
        keep_alive = current.get_runtime().has_threads
        for envelope in (
            smtp.render_envelopes(wrapped, mail) if isinstance(mail, EmailMessage) else [mail]
        ):
            if rejections := smtp.connection_pool.get().send(
                key, wrapped, envelope, keep_alive=keep_alive
            ):
                self._retry_rejected_recipients(envelope, rejections)

    def _retry_rejected_recipients(
        self, envelope: smtp.Envelope, rejections: smtp.Rejections
    ) -> None:
        """Enqueue separate jobs for the permanently and the temporarily rejected recipients, so
        that no recipient gets a duplicate."""
        error = smtplib.SMTPRecipientsRefused(dict(rejections))
        permanent = [address for address, (code, _) in rejections.items() if code >= 500]
        temporary = [address for address in rejections if address not in permanent]
        if set(envelope.recipients) in (set(permanent), set(temporary)):
            raise error
        failure = Fail(f"The mail reached only some recipients: {describe_error(error)}")
        job, options = current_job(), _get_job_options(is_for_admins=False)
        if job is None:  # The mail is being sent directly, outside a job.
            raise failure
        retry_options = {"retry": max(job.retries_left - 1, 0)}
        if current.get_runtime().supports_delays:
            retry_options["delay"] = compute_retry_delay(options["backoff"], job.attempts)  # type: ignore[assignment]
        try:
            for recipients, overrides in ((permanent, {}), (temporary, retry_options)):
                if recipients:
                    stored = stored_mail.dump(envelope._replace(recipients=recipients))
                    task = mark_as_continuation(send_stored.using(**options | overrides))
                    try:
                        task.enqueue(self.alias, stored)
                    except Error:
                        task.using(store="auto").enqueue(self.alias, stored)
        except OrdoqError as enqueue_error:
            raise failure from enqueue_error


@ordoq_task
def send_stored(alias: str | None, stored: str | dict[str, Any]) -> None:
    """Send a stored mail. Stored jobs contain this path and signature, so neither may change."""
    options = _get_mailer_options(alias)
    if options is None:
        raise Fail(f"MAILERS no longer has the alias {alias!r}. Restore it, and retry the job.")
    backend = EmailBackend(**options)
    try:
        backend.deliver_mail(stored_mail.load(stored))
    except Exception as error:
        if mail_errors.is_delivery_in_doubt(error):
            raise Fail(
                f"The service may have accepted the mail: {describe_error(error)}"
            ) from error
        if mail_errors.is_permanent(error):
            raise Fail(describe_error(error)) from error
        raise


def _send_on_commit(alias: str | None, mail: _Mail, database: str) -> None:
    """Send `mail` after the commit. The caller cannot see an error then, so a job retries it."""

    def send_or_enqueue_retry() -> None:
        for stored in mail.stored:
            try:
                send_stored(alias, stored)
            except Fail:
                raise
            except Exception:
                options = _get_job_options(is_for_admins=False)
                # The store has rejected this mail once, and would again if that was for its size.
                options["store"] = "never" if len(stored) > _MAX_RETRY_PAYLOAD_SIZE else "auto"
                mark_as_continuation(send_stored.using(**options)).enqueue(alias, stored)

    transaction.on_commit(send_or_enqueue_retry, database, robust=True)


def _enqueue_mails(alias: str | None, mails: list[_Mail]) -> list[_Mail]:
    """Enqueue `mails`, and return the ones that the queue or the store rejected."""
    rejected = []
    tasks = {
        is_for_admins: send_stored.using(**_get_job_options(is_for_admins=is_for_admins))
        for is_for_admins in {mail.is_for_admins for mail in mails}
    }
    # Inside a transaction, batch even one mail: the batch's savepoint keeps a failed insert from
    # aborting the caller's transaction.
    is_batch = True not in tasks and (len(mails) > 1 or connections.is_in_transaction())
    with raise_if_transaction_aborts("storing mail"), suppress(Error):
        with current.get_runtime().transactional_enqueuer.batch_inserts(is_batch):
            for mail in mails:
                try:
                    for stored in mail.stored:
                        tasks[mail.is_for_admins].enqueue(alias, stored)
                except OrdoqError, Error:
                    rejected.append(mail)
        return rejected
    return mails


def _get_job_options(*, is_for_admins: bool) -> Any:
    runtime = current.get_runtime()
    options = runtime.config.get_mail_options()
    if is_for_admins:  # An error report must survive the rollback that the error causes.
        options["on_commit"] = False
    cannot_write = is_in_event_loop() or (is_for_admins and connections.is_in_transaction())
    if runtime.store is not None and cannot_write and options["store"] == "always":
        options["store"] = "auto"
    if not runtime.supports_delays:
        options["retry"] = min(options["retry"], _EAGER_RETRIES)
    return options


def _get_mailer_options(alias: str | None) -> dict[str, Any] | None:
    if alias is None:
        return {}
    mailer = getattr(settings, "MAILERS", {}).get(alias)
    return None if mailer is None else {**mailer.get("OPTIONS", {}), "alias": alias}


def _can_defer_rendering(message: EmailMessage) -> bool:
    """Return True if `message` is certain to render without an error. Rendering takes as long as
    sending, so the job renders such messages."""
    if type(message) not in (EmailMessage, EmailMultiAlternatives):
        return False
    addresses = (message.from_email, *message.recipients(), *message.reply_to)
    alternatives = getattr(message, "alternatives", ())
    texts = (message.subject, message.body, *(content for content, _ in alternatives))
    return (
        vars(message).keys() <= _STANDARD_ATTRIBUTES
        and not (message.attachments or message.extra_headers)
        and settings.DEFAULT_CHARSET == "utf-8"
        and all(mimetype == "text/html" for _, mimetype in alternatives)
        and all(isinstance(value, str) and _is_plain_address(value) for value in addresses)
        and all(
            isinstance(value, str) and (value.isascii() or not _has_surrogate(value))
            for value in texts
        )
        and str(message.subject).isprintable()
        and "=?" not in message.subject
    )


_has_surrogate = re.compile("[\ud800-\udfff]").search


def _is_for_admins(message: EmailMessage) -> bool:
    admins = [admin if isinstance(admin, str) else admin[1] for admin in settings.ADMINS]
    return message.recipients() == admins and message.from_email == settings.SERVER_EMAIL


def _is_in_mail_job() -> bool:
    attempt = current_attempt.get()
    spec = current_event_task.get() or (attempt.job.spec if attempt else None)
    return spec is not None and spec.path == send_stored.path
