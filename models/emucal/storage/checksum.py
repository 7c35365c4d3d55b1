"""A checksum at the end of a file, which shows that every byte before it is as it was written."""

import hashlib

_LABEL = b"\nemucal sha256 "
_LENGTH = len(_LABEL) + 64 + 1


def checksum_line(content: bytes | memoryview) -> bytes:
    """The line to write after ``content``."""
    return _LABEL + hashlib.sha256(content).hexdigest().encode() + b"\n"


def verified(stored: bytes) -> memoryview | None:
    """The content before the checksum, or None if the checksum is absent or does not match."""
    content = memoryview(stored)[:-_LENGTH]
    return content if stored[-_LENGTH:] == checksum_line(content) else None
