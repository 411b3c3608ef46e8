"""Stored mail. Version 1 is in `forwarding_payload_1.json`."""

from ordoq_django.contrib.mail import send_stored
from tests.compatibility import load_fixture


def test_version_2_is_delivered(smtp_server):
    for payload in load_fixture("mail_2.json"):
        send_stored("default", payload)
    assert [message["Subject"] for message in smtp_server.received] == ["Attributes", "Rendered"]
    for message in smtp_server.received:
        assert [part.get_payload(decode=True) for part in message.walk()][-1] == b"\xff\x00"


def test_version_3_is_delivered(smtp_server):
    (payload,) = load_fixture("mail_3.json")
    send_stored("default", payload)
    body, attachment = smtp_server.received[0].get_payload()
    assert body.get_payload(decode=True).decode().strip() == "Grüße"
    assert attachment.get_payload(decode=True) == b"\xff\x00" * 400
