"""A site as one `.npz` file, with an array for each modality."""

import math
import zipfile
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from fedsift import limits
from fedsift.common.records import Array
from fedsift.data.formats.cells import Words
from fedsift.data.formats.names import is_ignored, missing_numbers, parse_labels
from fedsift.data.reading import roles
from fedsift.data.samples import Column, Labels, Numbered, Problem, Samples
from fedsift.errors import UserError
from fedsift.values import Reading


def read_npz(path: Path, reading: Reading) -> Samples:
    arrays = _load_arrays(path, reading.ignore)
    lower = {name.casefold(): name for name in arrays}
    named = roles.role_names(lower, reading) | (
        {"classes": "classes"} if "classes" in lower else {}
    )
    meta = {role: arrays[lower[name]] for role, name in named.items()}
    reserved = {"label", "split", "group", *named.values()}
    arrays = {name: array for name, array in arrays.items() if name.casefold() not in reserved}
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
                " of shape (n, time, channels) or (n, features). Set ignore or label-column to it."
            )
        if codes := missing_numbers(name, reading):
            arrays[name] = np.where(np.isin(array, codes), np.float32("nan"), array)
    numbers = np.arange(len(next(iter(arrays.values()))))
    places = Numbered([f"{path}, row "], numbers)
    problems = roles.absent_roles(str(path), named, reading)
    sides = _texts(meta["split"]).map(roles.side_of) if "split" in meta else None
    for row in np.flatnonzero(~sides.present)[:1000].tolist() if sides else ():
        problems.append(Problem(places[row], "split is neither train nor test."))
    labels: list[Labels] = [()] * len(numbers)
    multi_label = False
    if "label" in meta:
        labels, multi_label = _labels(path, meta, reading, problems)
    return Samples(
        source=str(path),
        ids=Numbered([""], numbers),
        places=places,
        labels=labels,
        columns={name: Column.of_array(arrays[name]) for name in sorted(arrays)},
        test=roles.held_out(sides, reading) if sides else None,
        groups=_texts(meta["group"]).tolist() if "group" in meta else None,
        multi_label=multi_label,
        problems=problems,
    )


def write_npz(path: Path, samples: Samples) -> None:
    """The inverse of `read_npz`, for whole signals and tables with at most one label each."""
    arrays = {name: column.values for name, column in samples.columns.items()}
    arrays["label"] = np.array(["".join(labels) for labels in samples.labels])
    arrays["split"] = np.where(np.isin(range(len(samples)), samples.test_rows), "test", "train")
    np.savez(path, allow_pickle=False, **arrays)


def _labels(
    path: Path, meta: dict[str, Array], reading: Reading, problems: list[Problem]
) -> tuple[list[Labels], bool]:
    label, several = meta["label"], reading.multi_label
    if label.size == len(label):
        typed, unknown = _texts(label), roles.unknown_labels("label", reading)
        problems += [] if reading.legacy else roles.merging(str(path), typed.texts)
        parsed = [parse_labels(text, several) for text in typed.texts]
        known = [() if "".join(each).casefold() in unknown else each for each in parsed]
        return typed.spread(known), several
    names = _texts(meta.get("classes", np.arange(label.shape[1]))).tolist()
    if label.shape[1:] != (len(names),) or not np.isin(label, (0, 1)).all():
        raise UserError(f"{path}: 'label' must be one label per sample, or 0 and 1 per class.")
    labels = [tuple(sorted(names[index] for index in np.flatnonzero(row))) for row in label]
    return labels, several or any(len(row) != 1 for row in labels)


def _load_arrays(path: Path, ignore: list[str]) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            _check_sizes(path, archive, ignore)
        with np.load(path) as file:
            return {name: np.asarray(file[name]) for name in file if not is_ignored(name, ignore)}
    except (zipfile.BadZipFile, ValueError, EOFError, MemoryError) as error:
        raise UserError(
            f"{path} cannot be read ({error}). Save it with np.savez, and text as str, not object."
        ) from None


def _check_sizes(path: Path, archive: zipfile.ZipFile, ignore: list[str]) -> None:
    """By what the arrays declare, before any is unpacked. Numbers will take at least 4 bytes."""
    size = 0
    for member in archive.infolist():
        if is_ignored(name := member.filename.removesuffix(".npy"), ignore):
            continue
        with archive.open(member) as file:
            header = (
                npy.read_array_header_1_0
                if npy.read_magic(file) == (1, 0)
                else npy.read_array_header_2_0
            )
            shape, _, dtype = header(file)
        for what, count, limit in (
            ("samples", math.prod(shape[:1]), limits.SAMPLES),
            ("channels", math.prod(shape[1:][-1:]), limits.CHANNELS),
        ):
            if count > limit:
                raise UserError(f"{path}: '{name}' has {count:,} {what}; the limit is {limit:,}.")
        size += math.prod(shape) * max(dtype.itemsize, 4)
    if size > limits.ARRAY_BYTES:
        raise UserError(f"{path} unpacks to more than the limit of 4 GiB. Split it.")


def _texts(array: Array) -> Words:
    distinct, codes = np.unique(array.ravel(), return_inverse=True)
    texts = [
        value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        for value in ("" if value != value else value for value in distinct.tolist())  # NaN
    ]
    return Words(texts, codes).map(str)
