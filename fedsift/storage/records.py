"""A stored record's file: a line with its format number, and then the record in MessagePack."""

from pathlib import Path
from typing import TypeVar

from fedsift.common import files
from fedsift.common.records import Record
from fedsift.storage import formats, migrations

R = TypeVar("R", bound=Record)


def save(path: Path, record: Record) -> None:
    files.write(path, formats.HEADER + record.pack())


def load(path: Path, kind: type[R]) -> R:
    """The record in a file of any released format. Raises DamagedError if it is not whole."""
    with formats.reading(path):
        number, content = formats.read(path)
        return kind.model_validate(migrations.upgraded(kind.__name__, content, number))
