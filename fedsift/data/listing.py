"""`samples.csv`: a row per sample, whose columns hold file paths, text or numbers."""

from collections import Counter
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from fedsift.data.media import KINDS, read_signal
from fedsift.data.samples import Column, Media, Samples, normal
from fedsift.data.sheet import Sheet, read_sheet
from fedsift.errors import UserError
from fedsift.protocol import Kind, Reading

_RESERVED = ("label", "split", "group", "id", "sample")
_UNREAD = (".dcm", ".nii", ".gz", ".svs", ".mp4", ".m4a", ".heic", ".pdf", ".txt", ".npz", ".mat")


def read_listing(path: Path, reading: Reading) -> Samples:
    sheet = read_sheet(path, reading.ignore)
    columns: dict[str, Column] = {}
    numeric = []
    for name in sorted(set(sheet.cells) - set(_RESERVED)):
        cells = sheet.cells[name]
        if not any(cells):
            continue
        if kind := _file_kind(sheet, name):
            columns[name] = _files(sheet, name, kind)
        elif sheet.is_numeric(name):
            numeric.append(name)
        else:
            columns[name] = Column.of_items("text", [normal(cell) or None for cell in cells])
    if numeric:
        if "table" in columns:
            raise UserError(f"{path}: 'table' names the numeric columns. Rename that column.")
        columns["table"] = Column.of_array(np.array([*map(sheet.numbers, numeric)]).T, numeric)
    if not columns:
        raise UserError(f"{path} has no samples. Add rows with file paths, text or numbers.")

    naming = ["id", "sample", *(m for m in columns if columns[m].kind not in ("text", "table"))]
    ids = next((sheet.cells[name] for name in naming if all(sheet.cells.get(name, [""]))), None)
    rows = range(len(sheet.lines))
    return Samples(
        source=str(path),
        ids=[cell.replace("\\", "/") for cell in ids] if ids else [str(row) for row in rows],
        places=[sheet.where(row) for row in rows],
        labels=sheet.labels(reading.multi_label),
        columns=dict(sorted(columns.items())),
        test=sheet.test(),
        groups=sheet.cells.get("group"),
        multi_label=reading.multi_label and "label" in sheet.cells,
        problems=sheet.problems,
    )


def _file_kind(sheet: Sheet, name: str) -> Kind | None:
    """The kind of file that most of a column's cells name, if they name files."""
    suffixes = [PurePosixPath(cell).suffix.lower() for cell in sheet.cells[name] if cell]
    if 2 * sum(suffix in _UNREAD for suffix in suffixes) > len(suffixes):
        raise UserError(
            f"{sheet.path}: column '{name}' names {suffixes[0]} files, which cannot be read."
            f" Convert them to one of {' '.join(KINDS)}, or set ignore={name}."
        )
    kinds = Counter(KINDS[suffix] for suffix in suffixes if suffix in KINDS)
    return kinds.most_common(1)[0][0] if 2 * kinds.total() >= len(suffixes) else None


def _files(sheet: Sheet, name: str, kind: Kind) -> Column:
    listed = cache(lambda folder: {normal(p.name).casefold(): p for p in folder.iterdir()})

    def locate(cell: str) -> Path:
        """Paths typed on Windows have backslashes, and any letter case."""
        path = sheet.path.parent
        for part in PurePosixPath(cell.replace("\\", "/")).parts:
            exact = path / part
            known = exact.exists() or not path.is_dir()
            path = exact if known else listed(path).get(normal(part).casefold(), exact)
        if not path.is_file():
            raise UserError("there is no such file. Give its path from the folder of samples.csv.")
        return path

    values: list[Any] = [None] * len(sheet.lines)
    channels: list[str] = []
    for row, cell in enumerate(sheet.cells[name]):
        try:
            if cell and kind == "signal":
                signal, found = read_signal(locate(cell))
                channels = channels or found
                if found != channels:
                    raise UserError(f"it has channels {found}, but earlier files have {channels}.")
                values[row] = signal
            elif cell:
                values[row] = Media(locate(cell))
        except UserError as error:
            sheet.complain(row, f"'{cell}': {error}")
    return Column.of_items(kind, values, channels)
