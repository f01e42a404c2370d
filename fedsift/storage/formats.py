"""The format number that checkpoints, standing federations, stores and models share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgpack

from fedsift.common import files

FORMAT = 4

_MAGIC = b"fedsift format "
HEADER = b"%s%d\n" % (_MAGIC, FORMAT)

Content = dict[str, Any]
"""A record's fields as they were read, before they are checked."""


def check(path: Path, number: int) -> None:
    files.check_format(path, number, FORMAT, unreleased=[2])


def read(path: Path) -> tuple[int, Content]:
    """A record file's format number and its content."""
    header, _, body = path.read_bytes().partition(b"\n")
    number = int(header.removeprefix(_MAGIC))
    check(path, number)
    return number, msgpack.unpackb(body, strict_map_key=False)


def is_current(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(HEADER)) == HEADER


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report content that is not what it should be as damage to the file."""
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError):
        raise files.DamagedError(f"{path} is damaged. Restore it from a backup.") from None
