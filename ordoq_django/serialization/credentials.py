"""Recognizes the names whose values must not be written to the database."""

import re

_CREDENTIAL_PATTERN = re.compile(r"token|secret|password|credential|api[ _-]?key", re.IGNORECASE)


def is_credential_name(name: str) -> bool:
    return _CREDENTIAL_PATTERN.search(name) is not None
