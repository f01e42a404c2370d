"""The forms in which a site may keep its data, and telling them apart."""

import math
import zipfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedsift import limits
from fedsift.data.listing import read_listing
from fedsift.data.media import KINDS
from fedsift.data.recordings import read_recordings
from fedsift.data.samples import (
    Column,
    Labels,
    Media,
    Problem,
    Samples,
    entries,
    is_ignored,
    normal,
    parse_labels,
)
from fedsift.data.sheet import parse_split
from fedsift.errors import UserError
from fedsift.protocol import Reading
from fedsift.records import Array


def is_site(path: Path, ignore: list[str]) -> bool:
    """Whether `path` is one site's data, and not a folder of sites."""
    if path.is_file():
        return True
    found = entries(path, ignore)
    folders = [entry for entry in found if entry.is_dir()]
    if _listing(found):
        return True
    if not folders:
        return not any(entry.suffix.lower() == ".npz" for entry in found)
    inside = [entries(folder, ignore) for folder in folders]
    flat = [_mostly_images(f) and not _listing(f) and not any(map(Path.is_dir, f)) for f in inside]
    return any(flat) and not _has_labelled_sites(inside)


def _has_labelled_sites(inside: list[list[Path]]) -> bool:
    """Whether a folder of bare images beside these is an unlabelled site, and not a class.

    It is if another has a listing, or two hold only folders, or they share two folders' names.
    """
    names = Counter(path.name for files in inside for path in files if path.is_dir())
    nested = sum(len(files) > 1 and all(map(Path.is_dir, files)) for files in inside)
    return any(map(_listing, inside)) or nested > 1 or sum(n > 1 for n in names.values()) > 1


def read_site(path: Path, reading: Reading) -> Samples:
    if not path.exists():
        raise UserError(f"{path} does not exist. Check the path.")
    found = [path] if path.is_file() else entries(path, reading.ignore)
    if path.is_file() and path.suffix.lower() == ".npz":
        return read_npz(path, reading)
    if listing := _listing(found):
        return read_listing(listing, reading)
    files = found if path.is_file() else _walk(path, reading.ignore)
    if _mostly_images(files):
        return read_class_folders(path, reading.ignore)
    if recordings := [file for file in files if _is_sheet(file)]:
        samples = read_recordings(path, recordings, reading)
        cause = "it is not a recording and is left out."
        strays = [Problem(str(file), cause, fatal=False) for file in files if not _is_sheet(file)]
        return replace(samples, problems=samples.problems + strays)
    raise UserError(
        f"{path} holds no data in a known form. A site is a .npz file, or a folder with class"
        " folders of images, a samples.csv, or recordings as .csv files."
    )


def read_class_folders(root: Path, ignore: list[str]) -> Samples:
    """`root/CLASS/**/*.png`. Images outside any class folder have no label."""
    files = [root] if root.is_file() else _walk(root, ignore)
    base = root.parent if root.is_file() else root
    images = [file for file in files if _is_image(file)]
    parts = [file.relative_to(base).parts for file in images]
    problems = [
        Problem(str(file), "it is not an image and is left out.", fatal=False)
        for file in files
        if not _is_image(file)
    ]
    if {"train", "test"} <= {part[0].casefold() for part in parts if len(part) > 2}:
        cause = (
            "its folders are splits, not classes. List the images in a samples.csv with a split."
        )
        problems.append(Problem(str(root), cause))
    depths = {part[0]: len(part) for part in parts}
    if 2 in depths.values() and (deep := [name for name, depth in depths.items() if depth > 2]):
        cause = (
            f"'{deep[0]}' is read as a class. If it is a site, beside one with no labels, list"
            " that one's images in a samples.csv."
        )
        problems.append(Problem(str(root), cause, fatal=False))
    return Samples(
        source=str(base),
        ids=["/".join(part) for part in parts],
        labels=[(normal(part[0]),) if len(part) > 1 else () for part in parts],
        columns={"image": Column.of_items("image", [Media(file) for file in images])},
        problems=problems,
    )


def read_npz(path: Path, reading: Reading) -> Samples:
    arrays = _load_arrays(path, reading.ignore)
    meta = {
        name.lower(): arrays.pop(name)
        for name in list(arrays)
        if name.lower() in ("label", "split", "group", "classes")
    }
    if not arrays:
        raise UserError(f"{path} has no modality. Add an array beside 'label'.")
    rows = {name: array.shape[:1] for name, array in (arrays | meta).items() if name != "classes"}
    if len(set(rows.values())) > 1 or () in rows.values():
        listed = ", ".join(f"'{name}' has {math.prod(n)}" for name, n in rows.items())
        raise UserError(f"{path}: every array needs one row per sample, but {listed}.")
    for name, array in arrays.items():
        if array.ndim not in (2, 3) or array.dtype.kind not in "fiub" or not array.size:
            raise UserError(
                f"{path}: '{name}' is {array.dtype} of shape {array.shape}. A modality is numbers"
                " of shape (n, time, channels) or (n, features); the 'ignore' setting skips it."
            )
    count = len(next(iter(arrays.values())))
    places = [f"{path}, row {row}" for row in range(count)]
    test, unknown = parse_split(_texts(meta["split"])) if "split" in meta else (None, [])
    labels, multi_label = _npz_labels(path, meta, reading.multi_label)
    return Samples(
        source=str(path),
        ids=[str(row) for row in range(count)],
        places=places,
        labels=labels or [()] * count,
        columns={name: Column.of_array(arrays[name]) for name in sorted(arrays)},
        test=test,
        groups=_texts(meta["group"]) if "group" in meta else None,
        multi_label=multi_label and "label" in meta,
        problems=[Problem(places[row], "split is neither train nor test.") for row in unknown],
    )


def write_npz(path: Path, samples: Samples) -> None:
    """The inverse of `read_npz`, for whole signals and tables with at most one label each."""
    arrays = {name: column.values for name, column in samples.columns.items()}
    arrays["label"] = np.array(["".join(labels) for labels in samples.labels])
    arrays["split"] = np.where(np.isin(range(len(samples)), samples.test_rows), "test", "train")
    np.savez(path, allow_pickle=False, **arrays)


def _npz_labels(path: Path, meta: dict[str, Array], several: bool) -> tuple[list[Labels], bool]:
    label = meta.get("label", np.zeros(0))
    if label.size == len(label):
        return [parse_labels(text, several) for text in _texts(label)], several
    names = _texts(meta.get("classes", np.arange(label.shape[1])))
    if label.shape[1:] != (len(names),) or not np.isin(label, (0, 1)).all():
        raise UserError(f"{path}: 'label' must be one label per sample, or 0 and 1 per class.")
    labels = [tuple(sorted(names[index] for index in np.flatnonzero(row))) for row in label]
    return labels, several or any(len(row) != 1 for row in labels)


def _load_arrays(path: Path, ignore: list[str]) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > limits.ARRAY_BYTES:
                raise UserError(f"{path} unpacks to more than the limit of 4 GiB. Split it.")
        with np.load(path) as file:
            return {name: np.asarray(file[name]) for name in file if not is_ignored(name, ignore)}
    except (zipfile.BadZipFile, ValueError, EOFError, MemoryError) as error:
        raise UserError(
            f"{path} cannot be read ({error}). Save it with np.savez, and text as str, not object."
        ) from None


def _texts(array: Array) -> list[str]:
    values = array.ravel().tolist()
    return [
        value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        for value in ("" if value != value else value for value in values)  # NaN is no text
    ]


def _walk(folder: Path, ignore: list[str]) -> list[Path]:
    found = entries(folder, ignore)
    return [file for path in found for file in (_walk(path, ignore) if path.is_dir() else [path])]


def _is_image(path: Path) -> bool:
    return KINDS.get(path.suffix.lower()) == "image"


def _is_sheet(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


def _mostly_images(files: list[Path]) -> bool:
    """A plot among recordings, or a spreadsheet among scans, does not change what a folder is."""
    return sum(map(_is_image, files)) > sum(map(_is_sheet, files))


def _listing(files: list[Path]) -> Path | None:
    return next((file for file in files if file.name.lower() == "samples.csv"), None)
