"""A site as one `.npz` file, with an array for each modality."""

import math
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from fedsift import limits
from fedsift.common.records import Array
from fedsift.data.columns import Column
from fedsift.data.formats.cells import Words
from fedsift.data.formats.names import is_ignored, missing_numbers, parse_labels
from fedsift.data.numbering import Numbered
from fedsift.data.reading import roles
from fedsift.data.samples import Labels, Problem, Samples
from fedsift.errors import UserError
from fedsift.values import Reading


def read_npz(path: Path, reading: Reading) -> Samples:
    return read_arrays(str(path), _load_arrays(path, reading.ignore), reading, {})


def read_arrays(
    source: str, arrays: Mapping[str, Array], reading: Reading, images: Mapping[str, Column]
) -> Samples:
    """Read an array for each modality and role, beside any modalities of images."""
    by_folded_name = {name.casefold(): array for name, array in arrays.items()}
    role_names = roles.role_names(by_folded_name, reading)
    if "classes" in by_folded_name:
        role_names["classes"] = "classes"
    meta = {role: by_folded_name[name] for role, name in role_names.items()}
    reserved = {"label", "split", "group", *role_names.values()}
    arrays = {name: array for name, array in arrays.items() if name.casefold() not in reserved}
    if not arrays and not images:
        raise UserError(f"{source} has no modality. Add an array beside 'label'.")
    rows = {name: array.shape[:1] for name, array in (arrays | meta).items() if name != "classes"}
    rows |= {name: (len(column.values),) for name, column in images.items()}
    if len(set(rows.values())) > 1 or () in rows.values():
        listed = ", ".join(f"'{name}' has {math.prod(shape)}" for name, shape in rows.items())
        raise UserError(f"{source}: every array needs one row per sample, but {listed}.")
    for name, array in arrays.items():
        if array.ndim not in (2, 3) or array.dtype.kind not in "fiub" or not array.size:
            raise UserError(
                f"{source}: '{name}' is {array.dtype} of shape {array.shape}. A modality is numbers"
                " of shape (n, time, channels) or (n, features). Set ignore or label-column to it."
            )
        if codes := missing_numbers(name, reading):
            arrays[name] = np.where(np.isin(array, codes), np.float32("nan"), array)
    columns = {name: Column.of_array(array) for name, array in arrays.items()} | dict(images)
    numbers = np.arange(*max(rows.values()))
    places = Numbered([f"{source}, row "], numbers)
    problems = roles.absent_roles(source, role_names, reading)
    test = None
    if "split" in meta:
        sides = _as_words(meta["split"]).map(roles.side_of)
        test = roles.held_out(sides, reading)
        for row in np.flatnonzero(~sides.present)[:1000].tolist():
            problems.append(Problem(places[row], "split is neither train nor test."))
    labels: list[Labels] = [()] * len(numbers)
    multi_label = False
    if "label" in meta:
        labels, multi_label = _labels(source, meta, reading, problems)
    return Samples(
        source=source,
        ids=Numbered([""], numbers),
        places=places,
        labels=labels,
        columns=dict(sorted(columns.items())),
        test=test,
        groups=_as_words(meta["group"]).tolist() if "group" in meta else None,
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
    source: str, meta: dict[str, Array], reading: Reading, problems: list[Problem]
) -> tuple[list[Labels], bool]:
    """Read each sample's labels, and whether it may have several. Adds to `problems`."""
    label = meta["label"]
    if label.size == len(label):
        words = _as_words(label)
        if not reading.legacy:
            problems += roles.merged_labels(source, words.texts)
        missing = roles.missing_labels("label", reading)
        parsed = [parse_labels(text, reading.multi_label) for text in words.texts]
        known = [() if "".join(labels).casefold() in missing else labels for labels in parsed]
        return words.spread(known), reading.multi_label
    names = _as_words(meta.get("classes", np.arange(label.shape[1]))).tolist()
    if label.shape[1:] != (len(names),) or not np.isin(label, (0, 1)).all():
        raise UserError(f"{source}: 'label' must be one label per sample, or 0 and 1 per class.")
    labels = [tuple(sorted(names[index] for index in np.flatnonzero(row))) for row in label]
    return labels, reading.multi_label or any(len(row) != 1 for row in labels)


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
    """Refuse arrays that are over a limit, by their headers, before any is unpacked."""
    size = 0
    for member in archive.infolist():
        name = member.filename.removesuffix(".npy")
        if is_ignored(name, ignore):
            continue
        with archive.open(member) as file:
            if npy.read_magic(file) == (1, 0):
                shape, _, dtype = npy.read_array_header_1_0(file)
            else:
                shape, _, dtype = npy.read_array_header_2_0(file)
        for what, count, limit in (
            ("samples", math.prod(shape[:1]), limits.SAMPLES),
            ("channels", math.prod(shape[1:][-1:]), limits.CHANNELS),
        ):
            if count > limit:
                raise UserError(f"{path}: '{name}' has {count:,} {what}; the limit is {limit:,}.")
        size += math.prod(shape) * max(dtype.itemsize, 4)  # numbers become float32
    if size > limits.ARRAY_BYTES:
        raise UserError(f"{path} unpacks to more than the limit of 4 GiB. Split it.")


def _as_words(array: Array) -> Words:
    distinct, codes = np.unique(array.ravel(), return_inverse=True)
    return Words([as_text(value) for value in distinct.tolist()], codes)


def as_text(value: object) -> str:
    if value != value:  # NaN
        return ""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
