"""Django's SMTP backend tests, applied to `EmailBackend`. `test_stored_mail.py` runs them."""

from django.core import mail
from mail import test_backends

import ordoq_django as ordoq
from ordoq_django.contrib.mail import EmailBackend

# These tests access the SMTP connection, or expect the backend itself to have opened one.
EXCLUDED_TESTS = """
    auth_attempted  server_open  reopen_connection  reopen_replaces_partial_connection
    smtp_connection_uses_host_and_port  smtp_connection_uses_timeout  connection_timeout_custom
    email_tls_attempts_starttls  email_ssl_attempts_ssl_connection  direct_construction_deprecated
    serialized_message_uses_crlf_line_ending  send_messages_after_open_failed
""".split()  # noqa: SIM905


class Tests(test_backends.SMTPBackendTests):
    backend_class = EmailBackend

    def create_backend(self, *, alias="test_alias", **options):
        options = {
            "host": self.smtp_controller.hostname,
            "port": self.smtp_controller.port,
        } | options
        if alias is None:
            return EmailBackend(**options)
        path = f"{EmailBackend.__module__}.EmailBackend"
        self.enterContext(self.settings(MAILERS={alias: {"BACKEND": path, "OPTIONS": options}}))
        return mail.mailers[alias]

    def get_mailbox_content(self):
        assert ordoq.wait_idle(20)
        assert ordoq.stats().completed, "The mail did not go through the queue."
        return super().get_mailbox_content()

    def get_smtp_envelopes(self):
        self.get_mailbox_content()
        return super().get_smtp_envelopes()

    def test_unknown_kwargs_ignored(self):
        self.backend_class = test_backends.smtp.EmailBackend  # The warning names the real backend.
        super().test_unknown_kwargs_ignored()


for name in EXCLUDED_TESTS:
    assert hasattr(Tests, f"test_{name}")
    setattr(Tests, f"test_{name}", None)
