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
    top = entries(path, reading.ignore)
    if _listing(top):
        return True
    folders = [entry for entry in top if entry.is_dir()]
    if not folders:
        return not any(entry.suffix.lower() == ".npz" for entry in top)
    inside = [entries(folder, reading.ignore) for folder in folders]
    if not reading.legacy and not any(map(_listing, inside)):
        if reading.folders and (depths := _image_depths(path, reading)):
            usual_depth = depths.most_common(1)[0][0]
            return usual_depth <= len(reading.folders.split("/"))
        if _are_levels(folders, inside) and _mostly_images(walk(folders[0], reading.ignore)):
            return True
    return any(map(_are_bare_images, inside)) and not _has_labelled_sites(inside)


def _are_bare_images(paths: list[Path]) -> bool:
    return _mostly_images(paths) and not _listing(paths) and not any(map(Path.is_dir, paths))


def _image_depths(path: Path, reading: Reading) -> Counter[int]:
    """Count the images by how many folders deep they lie."""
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
    lowest = Counter(entry.name for path in below for entry in path.iterdir() if entry.is_dir())
    if are_splits(names):
        return len(folders) > 1 and not lowest
    return not any(count > 1 and name.isalpha() for name, count in lowest.items())


def _has_labelled_sites(inside: list[list[Path]]) -> bool:
    """Whether a folder of bare images beside these is an unlabelled site, and not a class.

    It is if another has a listing, or two hold only folders, or they share two folders' names.
    """
    names = Counter(path.name for files in inside for path in files if path.is_dir())
    nested = sum(len(files) > 1 and all(map(Path.is_dir, files)) for files in inside)
    shared = sum(count > 1 for count in names.values())
    return any(map(_listing, inside)) or nested > 1 or shared > 1


def read_site(path: Path, reading: Reading, known: Mapping[str, Shape] | None = None) -> Samples:
    """Read one site's data, in any form. `known` are the modalities of the model it is for."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path.")
    if path.is_file() and path.suffix.lower() == ".npz":
        return read_npz(path, reading)
    top = [path] if path.is_file() else entries(path, reading.ignore)
    listing = _listing(top)
    no_signals = known and all(shape.kind != "signal" for shape in known.values())
    if no_signals and path.is_file() and _is_sheet(path):
        listing = path  # whatever its name, it cannot be a recording
    if listing:
        return read_listing(Sheet(listing, reading, dtype="f4"), known)
    files = top if path.is_file() else walk(path, reading.ignore)
    if _mostly_images(files):
        beside = [file for file in top if _is_sheet(file)]
        if reading.label_column and len(beside) == 1:
            return read_listing(Sheet(beside[0], reading, dtype="f4"), known)
        return read_class_folders(path, reading)
    if sheets := [file for file in files if _is_sheet(file)]:
        # A workbook is a recording only where there is no CSV file.
        recordings = [file for file in sheets if file.suffix.lower() != ".xlsx"] or sheets
        samples = read_recordings(path, recordings, reading, known)
        cause = "it is not a recording and is left out."
        strays = sorted(set(files) - set(recordings))
        notes = [Problem(str(file), cause, fatal=False) for file in strays]
        return replace(samples, problems=samples.problems + notes)
    raise UserError(
        f"{path} holds no data in a known form. A site is a .npz file, or a folder with class"
        " folders of images, a samples.csv or samples.xlsx, or recordings as .csv files."
    )


def _is_sheet(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _mostly_images(files: list[Path]) -> bool:
    """Whether images outnumber sheets. A plot among recordings does not make a folder images."""
    sheets = sum(map(_is_sheet, files))
    images = 0
    for file in files:
        if kind_of(file) == "image":
            images += 1
            if images > sheets:
                return True
    return False


def _listing(files: list[Path]) -> Path | None:
    """Find samples.csv, or the same with another sheet's suffix."""
    by_name = {file.name.lower(): file for file in files}
    for suffix in SUFFIXES:
        if file := by_name.get(f"samples{suffix}"):
            return file
    return None
