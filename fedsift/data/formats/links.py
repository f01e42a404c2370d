"""A listing's columns that name files: by their path, by their name, or by it without a suffix."""

import os
from collections import defaultdict
from functools import cached_property
from pathlib import Path, PurePosixPath

from fedsift.data.formats.media import KINDS
from fedsift.data.formats.names import is_ignored, normal
from fedsift.data.formats.sheet import Sheet
from fedsift.errors import UserError


class Links:
    """Finds the files that a listing's cells name, in the listing's folder and below it."""

    def __init__(self, sheet: Sheet) -> None:
        self._sheet = sheet
        self._root = sheet.path.parent

    def locate(self, cell: str, column: str) -> Path:
        paths = self.candidates(cell, column)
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

    def candidates(self, cell: str, column: str) -> list[Path]:
        """The files that a cell may name, with backslashes or any letter case, as on Windows.

        One at that very path is preferred, and then those in a folder named as the column or sheet.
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
        telling = {column, f"{column}s", _folded(self._sheet.path.stem)}
        by_column = [path for path, parts in matches if telling.intersection(parts)]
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


def _folded(name: str) -> str:
    return normal(name).casefold()
