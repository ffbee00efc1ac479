"""How texts go into the tables, and how damage is noticed when they come out."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from zlib import crc32

from ..core.values.errors import ConfigError, StoreError


def escape(text: str) -> str:
    """Make any text ASCII: Postgres refuses NUL, and both databases refuse lone surrogates."""
    if not isinstance(text, str):
        raise ConfigError(f"An id must be text, not {type(text).__name__}. Pass str(value).")
    return text.encode("unicode_escape").decode("ascii")


def unescape(text: str) -> str:
    if "\\" not in text and text.isascii():  # as most are, and the codec is slow to look up
        return text
    return text.encode("ascii").decode("unicode_escape")


def digest(*texts: str) -> str:
    """Return a short key for texts of any length, which an index could not hold."""
    return sha256("\0".join(map(escape, texts)).encode()).hexdigest()[:32]


def check_ascii(what: str, *texts: str) -> None:
    """Refuse texts that a database could change. `what` may show the first one as `{!r}`."""
    for text in texts:
        if not text.isascii() or "\0" in text:
            raise StoreError(f"{what.format(*texts)} is not printable ASCII.")


def checksum(key: object, body: str) -> int:
    return crc32(f"{key}\0{body}".encode())


def is_intact(key: object, body: object, stored: object) -> bool:
    """Say whether a body matches its checksum. Entries of format 1 have none."""
    return isinstance(body, str) and (stored is None or stored == checksum(key, body))


def verified(what: str, key: object, body: object, stored: object) -> str:
    if not is_intact(key, body, stored):
        raise damaged(what)
    return str(body)


@contextmanager
def decoding(what: str) -> Iterator[None]:
    """Report a column that cannot be decoded as damage."""
    try:
        yield
    except (ValueError, TypeError, AttributeError, LookupError, OverflowError, OSError):
        raise damaged(what) from None


def damaged(what: str) -> StoreError:
    return StoreError(f"{what} is damaged. Restore the store from a backup.")
