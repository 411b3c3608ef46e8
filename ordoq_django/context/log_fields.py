"""Reads the log fields that the project has bound with structlog."""

import sys
from typing import Any

lazy from structlog.contextvars import get_contextvars


def get_log_fields() -> dict[str, Any]:
    # Nothing is bound before structlog is imported, and that import takes longer than Ordoq's.
    return get_contextvars() if "structlog" in sys.modules else {}
