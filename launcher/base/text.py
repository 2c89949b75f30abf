"""Text that another program wrote: reading it whatever its encoding, and keeping it short."""

import json
import re

# Halves of a UTF-16 pair, which cannot be encoded, and NUL, which no record may hold.
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def decode(data: bytes) -> str:
    """Reads UTF-8, UTF-16 or UTF-32, with or without a byte order mark. Bytes that are not text become U+FFFD."""
    return data.decode(json.detect_encoding(data), errors="replace")


def storable(text: str) -> str:
    return _UNSTORABLE.sub("\ufffd", text)


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."
