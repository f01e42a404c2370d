"""The forms in which a site may keep its data, and telling them apart."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from fedsift.data.formats.grid import SUFFIXES
from fedsift.data.formats.media import kind_of
from fedsift.data.formats.names import entries, walk
from fedsift.data.formats.sheet import Sheet
from fedsift.data.reading.arrays import read_npz
from fedsift.data.reading.folders import are_patients, are_splits, read_class_folders
from fedsift.data.reading.listing import read_listing
from fedsift.data.reading.recordings import read_recordings
from fedsift.data.samples import Problem, Samples
from fedsift.errors import UserError
from fedsift.values import Reading, Shape


def is_site(path: Path, reading: Reading) -> bool:
    """Whether `path` is one site's data, and not a folder of sites."""
    if path.is_file():
        return True
    found = entries(path, reading.ignore)
    folders = [entry for entry in found if entry.is_dir()]
    if _listing(found):
        return True
    if not folders:
        return not any(entry.suffix.lower() == ".npz" for entry in found)
    inside = [entries(folder, reading.ignore) for folder in folders]
    if not reading.legacy and not any(map(_listing, inside)):
        if reading.folders and (depths := _image_depths(path, reading)):
            return max(depths, key=depths.__getitem__) <= len(reading.folders.split("/"))
        if _are_levels(folders, inside) and _mostly_images(walk(folders[0], reading.ignore)):
            return True
    flat = [_mostly_images(f) and not _listing(f) and not any(map(Path.is_dir, f)) for f in inside]
    return any(flat) and not _has_labelled_sites(inside)


def _image_depths(path: Path, reading: Reading) -> Counter[int]:
    images = (file for file in walk(path, reading.ignore) if kind_of(file) == "image")
    return Counter(len(file.relative_to(path).parts) - 1 for file in images)


def _are_levels(folders: list[Path], inside: list[list[Path]]) -> bool:
    """Whether these are splits, or classes that hold a folder for each split or patient."""
    below = [path for files in inside for path in files if path.is_dir()]
    if are_splits([folder.name for folder in folders]):
        return True
    names = [path.name for path in below]
    if not (are_patients(names) or are_splits(names)):
        return False
    # Sites may hold those too, but then classes lie below them.
    lowest = Counter(p.name for path in below for p in path.iterdir() if p.is_dir())
    if are_splits(names):
        return len(folders) > 1 and not lowest
    return not any(count > 1 and name.isalpha() for name, count in lowest.items())


def _has_labelled_sites(inside: list[list[Path]]) -> bool:
    """Whether a folder of bare images beside these is an unlabelled site, and not a class.

    It is if another has a listing, or two hold only folders, or they share two folders' names.
    """
    names = Counter(path.name for files in inside for path in files if path.is_dir())
    nested = sum(len(files) > 1 and all(map(Path.is_dir, files)) for files in inside)
    return any(map(_listing, inside)) or nested > 1 or sum(n > 1 for n in names.values()) > 1


def read_site(path: Path, reading: Reading, known: Mapping[str, Shape] | None = None) -> Samples:
    """`known` are the modalities of the model that the samples are for, if there is one."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path.")
    found = [path] if path.is_file() else entries(path, reading.ignore)
    if path.is_file() and path.suffix.lower() == ".npz":
        return read_npz(path, reading)
    no_signals = known and all(shape.kind != "signal" for shape in known.values())
    if listing := _listing(found) or (no_signals and path.is_file() and _is_sheet(path) and path):
        return read_listing(Sheet(listing, reading, dtype="f4"), known)
    files = found if path.is_file() else walk(path, reading.ignore)
    if _mostly_images(files):
        beside = [file for file in found if _is_sheet(file)]
        if reading.label_column and len(beside) == 1:
            return read_listing(Sheet(beside[0], reading, dtype="f4"), known)
        return read_class_folders(path, reading)
    sheets = [file for file in files if _is_sheet(file)]
    if recordings := [file for file in sheets if file.suffix.lower() != ".xlsx"] or sheets:
        samples = read_recordings(path, recordings, reading, known)
        cause = "it is not a recording and is left out."
        strays = [Problem(str(file), cause, False) for file in sorted({*files} - {*recordings})]
        return replace(samples, problems=samples.problems + strays)
    raise UserError(
        f"{path} holds no data in a known form. A site is a .npz file, or a folder with class"
        " folders of images, a samples.csv or samples.xlsx, or recordings as .csv files."
    )


def _is_sheet(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _mostly_images(files: list[Path]) -> bool:
    """A plot among recordings, or a spreadsheet among scans, does not change what a folder is."""
    sheets, images = sum(map(_is_sheet, files)), 0
    return any((images := images + (kind_of(file) == "image")) > sheets for file in files)


def _listing(files: list[Path]) -> Path | None:
    names = {file.name.lower(): file for file in files}
    return next((names[name] for s in SUFFIXES if (name := f"samples{s}") in names), None)
