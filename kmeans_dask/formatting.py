"""Formatting of sizes, durations, counts and file names for messages."""

import re

# Control characters, bidirectional overrides and surrogates.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def format_bytes(byte_count: float) -> str:
    """Format `byte_count` with a decimal unit, as in '1.5 MB'."""
    value = byte_count
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if abs(value) < 999.5 or unit == "TB":
            break
        value /= 1000
    return f"{value:.1f} {unit}" if unit != "B" and abs(value) < 99.95 else f"{value:.0f} {unit}"


def format_duration(seconds: float) -> str:
    """Format `seconds` with at most two units, as in '1 min 30 s'."""
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds < 9.95 else f"{seconds:.0f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Format `count` with its noun. `plural` defaults to `singular` followed by an 's'."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def escape_unprintable(text: str) -> str:
    r"""Escape control characters, and file name bytes that are not UTF-8, as in '\xe9'."""
    return _UNPRINTABLE.sub(_escape_character, text)


def _escape_character(match: re.Match[str]) -> str:
    code_point = ord(match[0])
    is_undecoded_byte = 0xDC80 <= code_point <= 0xDCFF  # From the `surrogateescape` handler.
    return f"\\x{code_point - 0xDC00:02x}" if is_undecoded_byte else ascii(match[0])[1:-1]
