"""A listing's columns that name files: by their path, by their name, or by it without a suffix."""

import os
import re
from collections import Counter, defaultdict
from functools import cached_property
from pathlib import Path, PurePosixPath

import numpy as np

from fedsift.data.formats.cells import MISSING
from fedsift.data.formats.media import KINDS, kind_of
from fedsift.data.formats.names import is_ignored, normal
from fedsift.data.formats.sheet import Sheet
from fedsift.data.reading.signals import signal_column
from fedsift.data.samples import Column, Media
from fedsift.errors import UserError
from fedsift.values import Kind

_UNREAD = (".nii", ".gz", ".svs", ".mp4", ".m4a", ".heic", ".pdf", ".txt", ".npz", ".mat", ".edf")
_FILE_HEADER = re.compile(r"(.*[\W_])?(image|img|file|filename|path|scan|audio|photo)s?([\W_].*)?")
_PATH = re.compile(r"([a-z]:)?[^\s:@]*[a-z][^\s:@]*[/\\][^:@]*\w|[^\s@]+\.[a-z][a-z0-9]{1,4}", re.I)


class Links:
    def __init__(self, sheet: Sheet) -> None:
        self._sheet, self._root = sheet, sheet.path.parent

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
            found = (self._candidates(cell, name)[:1] for cell in cells)
            kinds = Counter(kind for paths in found for kind in map(kind_of, paths) if kind)
            if kinds.total() >= max(5, len(cells) / 10):  # the others' files are missing
                return kinds.most_common(1)[0][0]
        if cells and 2 * kinds.total() >= len(cells):
            return kinds.most_common(1)[0][0]
        if 2 * sum(suffix in _UNREAD for suffix in suffixes) > len(cells):
            raise UserError(
                f"{sheet.path}: column '{name}' names {suffixes[0]} files, which cannot be read."
                f" Convert them to one of {' '.join(KINDS)}, or set ignore={name}."
            )
        paths = [
            cell
            for cell in cells
            if len(cell) < 300 and cell.count(" ") < 4 and _PATH.fullmatch(cell)
        ]
        if varied and len(cells) >= 5 and 2 * len(paths) > len(cells) and not sheet.reading.legacy:
            raise UserError(
                f"{sheet.path}: column '{name}' seems to name files, but '{paths[0]}' is none that"
                f" can be read. Give paths from the folder of this file, or set ignore={name}."
            )
        return None

    def column(self, name: str, kind: Kind, rate: float) -> Column:
        sheet, words = self._sheet, self._sheet.words(name)
        firsts = np.unique(words.codes, return_index=True)[1].tolist()
        rows = np.split(np.argsort(words.codes), np.cumsum(words.counts)[:-1])
        paths: list[Path | None] = [None] * len(firsts)

        def complain(code: int, error: UserError) -> None:
            sheet.complain(firsts[code], f"'{words.texts[code]}': {error}", rows[code])

        for code, cell in enumerate(words.texts):
            try:
                paths[code] = None if cell.casefold() in MISSING else self._locate(cell, name)
            except UserError as error:
                complain(code, error)
        if kind == "signal":
            column = signal_column(paths, sheet.reading, rate, complain)
            return Column(kind, column.values[words.codes], column.channels, column.rate)
        return Column.of_items(
            kind, words.spread([p and Media.of(p, sheet.reading) for p in paths])
        )

    def _locate(self, cell: str, column: str) -> Path:
        if not (found := self._candidates(cell, column)):
            raise UserError(
                f"there is no such file. Give its path from the folder of {self._sheet.path.name}."
            )
        if len(found) > 1:
            a, b = (path.relative_to(self._root) for path in found[:2])
            raise UserError(f"it may be {a} or {b}. Give its path, or name the others in 'ignore'.")
        return found[0]

    def _candidates(self, cell: str, column: str) -> list[Path]:
        """Paths typed on Windows have backslashes, and any letter case."""
        cell = cell.replace("\\", "/")
        if os.path.isfile(self._root / cell):  # noqa: PTH113 (a sentence is too long a name)
            return [self._root / cell]
        *folders, name = [_folded(part) for part in PurePosixPath(cell).parts] or [""]
        found = [
            (path, parts)
            for path, parts in self._by_name.get(name, ())
            if parts[len(parts) - len(folders) :] == folders
        ]
        exact = [path for path, parts in found if parts == folders]
        akin = [path for path, parts in found if {column, f"{column}s"} & {*parts}]
        return exact or akin or [path for path, _ in found]

    @cached_property
    def _by_name(self) -> dict[str, list[tuple[Path, list[str]]]]:
        """Each file with its folders, under its name with and without its suffix."""
        found, ignore = defaultdict(list), self._sheet.reading.ignore
        for folder, folders, names in os.walk(self._root, followlinks=True):
            folders[:] = sorted(name for name in folders if not is_ignored(name, ignore))
            parts = [_folded(part) for part in Path(folder).relative_to(self._root).parts]
            for path in (
                Path(folder, name) for name in sorted(names) if not is_ignored(name, ignore)
            ):
                for key in {path.name, path.stem if path.suffix.lower() in KINDS else path.name}:
                    found[_folded(key)].append((path, parts))
        return found


def _folded(name: str) -> str:
    return normal(name).casefold()
