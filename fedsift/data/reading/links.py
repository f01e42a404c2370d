"""A listing's columns that name files: by their path, by their name, or by it without a suffix."""

import os
import re
from collections import Counter, defaultdict
from functools import cached_property
from pathlib import Path, PurePosixPath

import numpy as np

from fedsift.data.columns import Column, Media
from fedsift.data.formats.cells import MISSING
from fedsift.data.formats.media import KINDS, kind_of
from fedsift.data.formats.names import is_ignored, normal
from fedsift.data.formats.sheet import Sheet
from fedsift.data.reading.signals import signal_column
from fedsift.errors import UserError
from fedsift.values import Kind

_UNREADABLE = (
    ".nii",
    ".gz",
    ".svs",
    ".mp4",
    ".m4a",
    ".heic",
    ".pdf",
    ".txt",
    ".npz",
    ".mat",
    ".edf",
)
_FILE_HEADER = re.compile(r"(.*[\W_])?(image|img|file|filename|path|scan|audio|photo)s?([\W_].*)?")
_PATH = re.compile(r"([a-z]:)?[^\s:@]*[a-z][^\s:@]*[/\\][^:@]*\w|[^\s@]+\.[a-z][a-z0-9]{1,4}", re.I)


class Links:
    """Finds the files that a listing's cells name, in the listing's folder and below it."""

    def __init__(self, sheet: Sheet) -> None:
        self._sheet = sheet
        self._root = sheet.path.parent

    def kind(self, name: str) -> Kind | None:
        """The kind of file that most of a column's cells name, if they name files."""
        sheet = self._sheet
        plain = sheet.plain(name)
        if plain is not None and not (_FILE_HEADER.fullmatch(name) or name in ("id", "sample")):
            return None
        words = sheet.words(name)
        cells = [cell for cell in words.filled[:200] if cell.casefold() not in MISSING]
        suffixes = [PurePosixPath(cell).suffix.lower() for cell in cells]
        kinds = Counter(KINDS[suffix] for suffix in suffixes if suffix in KINDS)
        varied = 2 * len(words.filled) > words.present.sum()
        may_be_names = (varied or _FILE_HEADER.fullmatch(name)) and not sheet.reading.legacy
        if 2 * kinds.total() < len(cells) and may_be_names:
            files = [path for cell in cells for path in self._candidates(cell, name)[:1]]
            kinds = Counter(kind for kind in map(kind_of, files) if kind)
            if kinds.total() >= max(5, len(cells) / 10):  # the others' files are missing
                return kinds.most_common(1)[0][0]
        if cells and 2 * kinds.total() >= len(cells):
            return kinds.most_common(1)[0][0]
        if 2 * sum(suffix in _UNREADABLE for suffix in suffixes) > len(cells):
            raise UserError(
                f"{sheet.path}: column '{name}' names {suffixes[0]} files, which cannot be read."
                f" Convert them to one of {' '.join(KINDS)}, or set ignore={name}."
            )
        paths = [cell for cell in cells if _looks_like_path(cell)]
        if varied and len(cells) >= 5 and 2 * len(paths) > len(cells) and not sheet.reading.legacy:
            raise UserError(
                f"{sheet.path}: column '{name}' seems to name files, but '{paths[0]}' is none that"
                f" can be read. Give paths from the folder of this file, or set ignore={name}."
            )
        return None

    def column(self, name: str, kind: Kind, rate: float) -> Column:
        """Read a column of file names as a modality. A file that fails spoils only its rows."""
        sheet = self._sheet
        words = sheet.words(name)
        rows_of = np.split(np.argsort(words.codes), np.cumsum(words.counts)[:-1])

        def complain(code: int, error: UserError) -> None:
            rows = rows_of[code]
            sheet.complain(int(rows.min()), f"'{words.texts[code]}': {error}", rows)

        paths: list[Path | None] = [None] * len(words.texts)
        for code, cell in enumerate(words.texts):
            try:
                paths[code] = None if cell.casefold() in MISSING else self._locate(cell, name)
            except UserError as error:
                complain(code, error)
        if kind == "signal":
            column = signal_column(paths, sheet.reading, rate, complain)
            return Column(kind, column.values[words.codes], column.channels, column.rate)
        media = [Media.of(path, sheet.reading) if path else None for path in paths]
        return Column.of_items(kind, words.spread(media))

    def _locate(self, cell: str, column: str) -> Path:
        paths = self._candidates(cell, column)
        if not paths:
            raise UserError(
                f"there is no such file. Give its path from the folder of {self._sheet.path.name}."
            )
        if len(paths) > 1:
            first, second = (path.relative_to(self._root) for path in paths[:2])
            raise UserError(
                f"it may be {first} or {second}. Give its path, or name the others in 'ignore'."
            )
        return paths[0]

    def _candidates(self, cell: str, column: str) -> list[Path]:
        """The files that a cell may name, with backslashes or any letter case, as on Windows.

        One at that very path is preferred, and then those in a folder named after the column.
        """
        cell = cell.replace("\\", "/")
        if os.path.isfile(self._root / cell):  # noqa: PTH113 (a sentence is too long a name)
            return [self._root / cell]
        *folders, name = [_folded(part) for part in PurePosixPath(cell).parts] or [""]
        matches = [
            (path, parts)
            for path, parts in self._by_name.get(name, ())
            if parts[len(parts) - len(folders) :] == folders
        ]
        exact = [path for path, parts in matches if parts == folders]
        by_column = [path for path, parts in matches if column in parts or f"{column}s" in parts]
        return exact or by_column or [path for path, _ in matches]

    @cached_property
    def _by_name(self) -> dict[str, list[tuple[Path, list[str]]]]:
        """Each file with its folders, under its name with and without its suffix."""
        ignore = self._sheet.reading.ignore
        files = defaultdict(list)
        for folder, subfolders, names in os.walk(self._root, followlinks=True):
            subfolders[:] = sorted(name for name in subfolders if not is_ignored(name, ignore))
            parts = [_folded(part) for part in Path(folder).relative_to(self._root).parts]
            for name in sorted(names):
                if is_ignored(name, ignore):
                    continue
                path = Path(folder, name)
                files[_folded(name)].append((path, parts))
                if path.suffix.lower() in KINDS:
                    files[_folded(path.stem)].append((path, parts))
        return files


def _looks_like_path(cell: str) -> bool:
    return len(cell) < 300 and cell.count(" ") < 4 and bool(_PATH.fullmatch(cell))


def _folded(name: str) -> str:
    return normal(name).casefold()
