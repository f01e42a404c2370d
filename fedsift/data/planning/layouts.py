"""Which folders and files are sites, and in which form a site keeps its samples."""

import re
from collections import Counter
from pathlib import Path
from typing import Literal, NamedTuple

from fedsift.data.formats.grid import SUFFIXES
from fedsift.data.formats.links import Links
from fedsift.data.formats.media import kind_of
from fedsift.data.formats.names import entries, walk
from fedsift.data.formats.sheet import Sheet
from fedsift.data.planning.expected import Expected
from fedsift.data.planning.folders import are_patients, are_splits, may_be_classes
from fedsift.data.planning.roles import side_of
from fedsift.data.planning.sampling import what_a_sample_is
from fedsift.data.planning.tables import file_kind
from fedsift.errors import UserError
from fedsift.values import Kind, Reading

_GLANCE = 2000
"""The rows that are read to tell what a sheet is."""
_PROSE_FILES = ("readme", "license", "licence", "notes", "info", "changelog", "citation")


class Layout(NamedTuple):
    form: Literal["arrays", "tables", "files", "recordings"]
    files: list[Path]
    reason: str
    strays: list[Path] = []


def plan_layout(path: Path, reading: Reading, expected: Expected | None = None) -> Layout:
    """Decide in which form one site's data is, and which files hold it."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path.")
    if path.is_file() and path.suffix.lower() == ".npz":
        return Layout("arrays", [path], "it is a .npz file")
    top = [path] if path.is_file() else entries(path, reading.ignore)
    if listing := _listing(top):
        return Layout("tables", [listing], "the file is named 'samples'")
    files = top if path.is_file() else walk(path, reading.ignore)
    if kind := _usual_kind(files):
        if sheets := _lists_of_files(path, files, reading):
            return Layout("tables", sheets, "it lists the files")
        chosen = [file for file in files if sample_kind(file) == kind]
        return Layout("files", chosen, f"most are {kind} files", sorted({*files} - {*chosen}))
    sheets = _sheets_among(files)
    if not sheets:
        example = f", such as {files[0].name}" if files else ""
        raise UserError(
            f"{path} holds no data in a known form{example}. A site is a .npz file, or a folder"
            f" with images, sounds, a table or recordings. Sheets are {' '.join(SUFFIXES)}."
        )
    is_table, reason = _are_tables(path, sheets, reading, expected)
    are_sides = all(split_of(path, sheet) for sheet in sheets)
    if is_table and len(sheets) > 1 and not (expected or are_sides):
        raise UserError(
            f"{path} has several tables, such as {sheets[0].name} and {sheets[1].name}. Name the"
            " right one samples.csv, or name them train and test; or set sample=window."
        )
    owners = {_without_side(sheet) for sheet in sheets if sheet.parent == path}
    if is_table and len(owners - {""}) > 1 and len(sheets) > 2 and not expected:
        raise UserError(
            f"{path} seems to hold the splits of several sites, such as {min(owners - {''})}. Put"
            " each site's tables in a folder of its own."
        )
    strays = sorted({*files} - {*sheets})
    return Layout("tables" if is_table else "recordings", sheets, reason, strays)


def _are_tables(
    root: Path, sheets: list[Path], reading: Reading, expected: Expected | None
) -> tuple[bool, str]:
    largest = max(sheets, key=lambda sheet: sheet.stat().st_size)
    if expected:
        if not any(shape.kind == "signal" for shape in expected.shapes.values()):
            return True, "the model says so"
        glance = Sheet(largest, reading, header=False, most_rows=_GLANCE)
        named = [name for name in glance.names if name in expected.shapes]
        return not all(map(glance.is_numeric, named)), "the model says so"
    if reading.sample:
        return reading.sample == "row", "a setting says so"
    if len(sheets) > 3 and may_be_classes([sheet.relative_to(root) for sheet in sheets]):
        return False, "they lie in folders"
    glance = Sheet(largest, reading, most_rows=_GLANCE)
    form, reason = what_a_sample_is(glance)
    if "no clock" in reason and len(glance) > _GLANCE / 2:  # a sensor may rest at first
        form, reason = what_a_sample_is(Sheet(largest, reading, most_rows=100 * _GLANCE))
    return form == "row", reason


def split_of(root: Path, sheet: Path) -> str:
    """The side of the split that a sheet's folders or its name tell. Empty if they tell none."""
    parts = sheet.relative_to(root).parts[:-1] if root.is_dir() else ()
    words = sheet.stem.replace("-", "_").split("_") if root.is_dir() else []
    return next(filter(None, map(side_of, [*parts, *words])), "")


def _without_side(sheet: Path) -> str:
    words = re.findall(r"[^\W\d_]+", sheet.stem.casefold())
    return "_".join(word for word in words if not side_of(word))


def _lists_of_files(root: Path, files: list[Path], reading: Reading) -> list[Path]:
    """The sheets among files that give their labels: one for all, or one for each split.

    Class folders come first, unless a setting names the label's column.
    """
    sheets = [file for file in _sheets_among(files) if file.suffix.lower() != ".txt"]
    beside = [sheet for sheet in sheets if sheet.parent == root]
    is_named = reading.label_column or reading.class_columns
    if is_named and len(beside) == 1:
        return beside
    samples = [file.relative_to(root) for file in files if sample_kind(file)] if sheets else []
    if not sheets or (may_be_classes(samples) and not is_named):
        return []
    if len(sheets) > 1 and not all(split_of(root, sheet) for sheet in sheets):
        return []
    glance = Sheet(sheets[0], reading, most_rows=200)
    links = Links(glance)
    return sheets if any(file_kind(glance, links, name) for name in glance.names) else []


def sample_kind(file: Path) -> Kind | None:
    """The kind of a file that is one sample: an image, a sound or a .npy."""
    return None if _is_sheet(file) else kind_of(file)


def _is_sheet(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _sheets_among(files: list[Path]) -> list[Path]:
    """A workbook counts only where there is no other sheet, and a .txt where there is neither."""
    sheets = [file for file in files if _is_sheet(file) and file.stem.lower() not in _PROSE_FILES]
    for lesser in (".txt", ".xlsx"):
        sheets = [file for file in sheets if file.suffix.lower() != lesser] or sheets
    return sheets


def _usual_kind(files: list[Path]) -> Kind | None:
    """The kind of file that outnumbers sheets. A plot among recordings is a stray."""
    kinds = Counter(filter(None, map(sample_kind, files)))
    sheets = [file for file in files if _is_sheet(file)]
    without_notes = [file for file in sheets if file.suffix.lower() != ".txt"]
    for kind, count in kinds.most_common(1):
        if count > len(without_notes) and 2 * count > len(sheets):
            return kind
    return None


def _listing(files: list[Path]) -> Path | None:
    """Find samples.csv, or the same with another sheet's suffix."""
    by_name = {file.name.lower(): file for file in files}
    for suffix in SUFFIXES:
        if file := by_name.get(f"samples{suffix}"):
            return file
    return None


# ---- One site, or several ----


def site_entries(root: Path, reading: Reading) -> list[Path]:
    """The sites in a folder. Empty if it is one site's data."""
    top = entries(root, reading.ignore) if root.is_dir() else []
    if _listing(top):
        return []
    folders = [entry for entry in top if entry.is_dir()]
    if folders and _are_one_site(root, folders, reading):
        return []
    sites = [entry for entry in top if entry.is_dir() or entry.suffix.lower() == ".npz"]
    sheets = _sheets_among(top)
    if sites or len(sheets) < 2 or _usual_kind(top) or all(split_of(root, each) for each in sheets):
        return sites
    return sheets if _are_tables(root, sheets, reading, None)[0] else []


def _are_one_site(root: Path, folders: list[Path], reading: Reading) -> bool:
    """Whether these are a site's splits or classes."""
    inside = [entries(folder, reading.ignore) for folder in folders]
    if not any(map(_listing, inside)):
        if reading.folders and (depths := _depths(root, reading)):
            return depths.most_common(1)[0][0] <= len(reading.folders.split("/"))
        if are_splits([folder.name for folder in folders]):
            return bool(_usual_kind(walk(folders[0], reading.ignore)))
        first = walk(folders[0], reading.ignore)
        if _usual_kind(first) and _lists_of_files(folders[0], first, reading):
            return False
        if _hold_patients_or_splits(inside) and _usual_kind(first):
            return True
    return any(map(_are_bare_files, inside)) and not _has_labelled_sites(inside)


def _are_bare_files(paths: list[Path]) -> bool:
    return not _listing(paths) and not any(map(Path.is_dir, paths)) and bool(_usual_kind(paths))


def _depths(root: Path, reading: Reading) -> Counter[int]:
    """Count the samples' files by how many folders deep they lie."""
    files = (file for file in walk(root, reading.ignore) if kind_of(file) or _is_sheet(file))
    return Counter(len(file.relative_to(root).parts) - 1 for file in files)


def _hold_patients_or_splits(inside: list[list[Path]]) -> bool:
    """Whether folders with these entries are classes, with a folder for each split or patient."""
    below = [path for files in inside for path in files if path.is_dir()]
    names = [path.name for path in below]
    if not (are_patients(names) or are_splits(names)):
        return False
    # Sites may hold those too, but then classes lie below them.
    lowest = Counter(entry.name for path in below for entry in path.iterdir() if entry.is_dir())
    if are_splits(names):
        return len(inside) > 1 and not lowest
    return not any(count > 1 and name.isalpha() for name, count in lowest.items())


def _has_labelled_sites(inside: list[list[Path]]) -> bool:
    """Whether a folder of bare files beside these is an unlabelled site, and not a class.

    It is if another has a listing, or two hold only folders, or they share two folders' names.
    """
    names = Counter(path.name for files in inside for path in files if path.is_dir())
    nested = sum(len(files) > 1 and all(map(Path.is_dir, files)) for files in inside)
    shared = sum(count > 1 for count in names.values())
    return any(map(_listing, inside)) or nested > 1 or shared > 1
