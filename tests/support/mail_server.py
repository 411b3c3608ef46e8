"""An SMTP server on loopback, with fault injection."""

import asyncio
import email

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import SMTP

import ordoq_django as ordoq
from tests.support import TEST_TIMEOUT
from tests.support.services import find_free_port


class SmtpServer:
    def __init__(self):
        self.port, self._controller = find_free_port(), None
        self.received, self.refused, self.envelopes = [], [], []
        self.connections = self.open_connection_count = self.max_open_connections = (
            self.quit_count
        ) = 0
        # The remaining attributes inject faults.
        self.subjects_to_reject_once = (
            set()
        )  # A message with one of these subjects gets one 451 reply.
        self.replies = {}  # Maps a recipient address to a list of RCPT replies.
        self.hangs_at_quit = self.disconnects_after_data = False
        self.data_reply_delay, self.max_mails_per_connection = 0, None

    def start(self):
        self._controller = _Controller(self, hostname="127.0.0.1", port=self.port)
        self._controller.start()
        return self

    def stop(self):
        if self._controller is not None:
            self._controller.stop()
            self._controller = None

    def wait_for_subjects(self):
        assert ordoq.wait_idle(TEST_TIMEOUT)
        return sorted(message["Subject"] for message in self.received)

    async def handle_MAIL(self, server, session, envelope, address, options):
        session.mail_count = getattr(session, "mail_count", 0) + 1
        if session.mail_count == 1:
            server.has_sent_mail = True
            self.connections += 1
            self.open_connection_count += 1
            self.max_open_connections = max(self.max_open_connections, self.open_connection_count)
        if self.max_mails_per_connection and session.mail_count > self.max_mails_per_connection:
            return "421 Too many mails"
        envelope.mail_from = address
        return "250 OK"

    async def handle_RCPT(self, server, session, envelope, address, options):
        if self.replies.get(address):
            return self.replies[address].pop()
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        message = email.message_from_bytes(envelope.content)
        if message["Subject"] in self.subjects_to_reject_once:
            self.subjects_to_reject_once.remove(message["Subject"])
            self.refused.append(message)
            return "451 Try again"
        self.received.append(message)
        self.envelopes.append(envelope)
        if self.disconnects_after_data:
            server.transport.abort()
        await asyncio.sleep(self.data_reply_delay)
        return "250 OK"

    async def handle_QUIT(self, server, session, envelope):
        self.quit_count += 1
        server.end_session()
        await asyncio.sleep(TEST_TIMEOUT * 3 if self.hangs_at_quit else 0)
        return "221 Bye"


class _Session(SMTP):
    has_sent_mail = False

    def end_session(self):
        if self.has_sent_mail:
            self.event_handler.open_connection_count -= 1
        self.has_sent_mail = False

    def connection_lost(self, error):
        self.end_session()
        super().connection_lost(error)


class _Controller(Controller):
    def factory(self):
        return _Session(self.handler, **self.SMTP_kwargs)
