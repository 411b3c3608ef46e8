"""Sanitizes user-supplied text for logs and terminals."""


def escape_unprintable(text: str) -> str:
    """Return `text` on one line, with control characters escaped."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() else char.encode("unicode_escape").decode() for char in text
    )


def escape_unprintable_lines(text: object) -> list[str]:
    return [escape_unprintable(line) for line in str(text).rstrip("\n").split("\n")]


def format_value_safely(value: object) -> str:
    try:
        return str(value)
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def truncate_text(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."
