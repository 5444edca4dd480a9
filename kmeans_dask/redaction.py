"""Removal of URL credentials from messages."""

import logging
import re

# An S3 secret key may contain slashes. A port followed by an @ in the path is not a password.
_USER_INFO = re.compile(
    r"(?:(?<=s3://)[^\s/?@:]*:[^\s@]*|(?<=://)[^\s/?@:]*:(?!\d+/|:)[^\s@]*|(?<=://)[^\s/?]*)"
    r"@(?:[^\s/?]*@)?"
)
_QUERY = re.compile(r"""(://[^\n?]*)\?[^\s'"]*=[^\s'"]*?(?=[.,:;)]?(?:[\s'"]|$))""")


def redact(text: str) -> str:
    """Remove the user names, passwords and signed queries from the URLs in `text`."""
    return _USER_INFO.sub("", _QUERY.sub(r"\1", text)) if "://" in text else text


def has_user_info(url: str) -> bool:
    """Return whether `url` contains a user name or a password."""
    return bool(_USER_INFO.search(url))


def redact_log_record(record: logging.LogRecord) -> bool:
    """Redact the message of `record` in place. As a logging filter, it keeps every record."""
    record.msg, record.args = redact(record.getMessage()), ()
    return True
