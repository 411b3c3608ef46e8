"""Serializes a mail as a job argument. The format is stored, so every version must stay readable.

Version 2 is a JSON string with either the bytes for an SMTP server or a message's attributes. For
large mail the bytes are stored as text, so that attachments are not base64-encoded twice. Version 3
allows that text to be non-ASCII.
"""

import base64
import email
import email.policy
import json
import sys
from email.message import Message, MIMEPart
from email.mime.base import MIMEBase
from functools import partial
from typing import Any

from django.core.mail import EmailAlternative, EmailMessage, EmailMultiAlternatives
from django.utils.module_loading import import_string

from ..serialization import codec
from .smtp import Envelope

# The size limit applies to the whole job, once it is stored.
_dump_value = partial(codec.dump, is_limited=False)
_MIN_TEXT_ENVELOPE_BYTES = 100_000
_TEXT_ATTRIBUTES = ("subject", "body", "from_email", "content_subtype")
_ADDRESS_ATTRIBUTES = ("to", "cc", "bcc", "reply_to")
_EXCLUDED_ATTRIBUTES = ("connection", "_connection", "anymail_status")


def dump(mail: EmailMessage | Envelope) -> str:
    """Serialize `mail`. Raise `SerializationError` if an attribute is not serializable."""
    if isinstance(mail, Envelope):
        return _dump_envelope(mail)
    # Anymail's sentinel for an option that is not set.
    unset = getattr(sys.modules.get("anymail.utils"), "UNSET", _EXCLUDED_ATTRIBUTES)
    attributes = {
        name: value for name, value in vars(mail).items() if name not in _EXCLUDED_ATTRIBUTES
    }
    fields: dict[str, Any] = {
        "version": 2,
        "class": codec.dump_class(type(mail)),
        "attributes": {},
    }
    for name, value in attributes.items():
        if value is unset:
            fields.setdefault("unset", []).append(name)
        elif name in ("attachments", "alternatives"):
            fields[name] = [_dump_attachment(item) for item in value]
        elif name in _ADDRESS_ATTRIBUTES:
            fields["attributes"][name] = [str(item) for item in value if item]
        else:
            fields["attributes"][name] = _dump_value(value)
    return json.dumps(fields)


def _dump_envelope(envelope: Envelope) -> str:
    if len(envelope.data) >= _MIN_TEXT_ENVELOPE_BYTES:
        # The previous release, which runs beside this one during a deploy, can send ASCII text.
        version = 2 if envelope.data.isascii() else 3
        text = envelope.data.decode(errors="surrogateescape")
        encoded = json.dumps({"version": version, "envelope": [*envelope[:2], text]})
        # The payload and then the SQL each double a quote or a backslash, so text with many
        # quotes or non-ASCII characters takes more space than base64.
        escaped_size = len(encoded) + 3 * (encoded.count("\\") + encoded.count('"'))
        if escaped_size < len(envelope.data) * 4 / 3:
            return encoded
    return json.dumps({"version": 2, "envelope": _dump_value(list(envelope))})


def _dump_attachment(attachment: Any) -> object:
    if isinstance(attachment, Message):
        return _dump_content(attachment)
    return [_dump_content(item) for item in attachment]


def _dump_content(content: Any) -> object:
    content = content.message() if isinstance(content, EmailMessage) else content
    if isinstance(content, Message):
        class_key = next(key for key, cls in _MIME_CLASSES.items() if isinstance(content, cls))
        return {"mime": class_key, "data": _dump_value(content.as_bytes())}
    return _dump_value(content.tobytes() if isinstance(content, memoryview) else content)


_MIME_CLASSES: dict[str, Any] = {
    "message": email.message.EmailMessage,
    "part": MIMEPart,
    "legacy part": MIMEBase,
    "legacy message": Message,
}


def load(data: str | dict[str, Any]) -> EmailMessage | Envelope:
    if isinstance(data, dict):
        return _load_version_1(data)
    fields = json.loads(data)
    if fields["version"] not in (2, 3):
        raise LookupError(f"This release cannot read mail format version {fields['version']}.")
    if "envelope" in fields:
        sender, recipients, content = codec.load(fields["envelope"])
        if isinstance(content, str):
            content = content.encode(errors="surrogateescape")
        return Envelope(sender, recipients, content)
    cls = codec.load_class(fields["class"], lambda cls: issubclass(cls, EmailMessage))
    message: Any = object.__new__(cls)  # The subclass's `__init__()` ran before serialization.
    EmailMessage.__init__(message)
    vars(message).update({name: codec.load(value) for name, value in fields["attributes"].items()})
    for name in fields.get("unset", ()):
        setattr(message, name, import_string("anymail.utils.UNSET"))
    for item in fields["attachments"]:
        if isinstance(item, list):
            message.attach(*map(_load_content, item))
        else:
            message.attachments.append(_load_content(item))
    if "alternatives" in fields:
        message.alternatives = [
            EmailAlternative(*map(_load_content, item)) for item in fields["alternatives"]
        ]
    return message  # type: ignore[no-any-return]


def _load_content(content: Any) -> Any:
    if not (isinstance(content, dict) and "mime" in content):
        return codec.load(content)
    is_legacy = content["mime"].startswith("legacy")
    policy: Any = email.policy.compat32 if is_legacy else email.policy.default
    part = email.message_from_bytes(codec.load(content["data"]), policy=policy)
    part.__class__ = _MIME_CLASSES[content["mime"]]
    return part


def _restore_content(content: Any) -> Any:
    return base64.b64decode(content["base64"]) if isinstance(content, dict) else content


def _load_version_1(fields: dict[str, Any]) -> EmailMessage:
    message = EmailMultiAlternatives(headers=fields["headers"])
    for name in (*_TEXT_ATTRIBUTES, *_ADDRESS_ATTRIBUTES, "encoding"):
        setattr(message, name, fields[name])
    for content, mimetype in fields["alternatives"]:
        message.attach_alternative(_restore_content(content), mimetype)
    for name, content, mimetype in fields["attachments"]:
        message.attach(name, _restore_content(content), mimetype)
    return message
