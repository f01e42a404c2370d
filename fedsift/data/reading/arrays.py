"""A site as one `.npz` file, with an array for each modality."""

import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from PIL import Image

from fedsift import limits
from fedsift.common.records import Array
from fedsift.data.columns import Column, Media
from fedsift.data.formats.cells import Words
from fedsift.data.formats.names import is_ignored, missing_numbers, parse_labels
from fedsift.data.formats.pictures import encoded, picture
from fedsift.data.numbering import Numbered
from fedsift.data.planning.arrays import plan_arrays
from fedsift.data.planning.expected import Expected
from fedsift.data.planning.roles import absent_roles, side_of
from fedsift.data.reading import roles
from fedsift.data.samples import Labels, Problem, Samples
from fedsift.errors import UserError
from fedsift.values import Reading


def read_npz(path: Path, reading: Reading, expected: Expected | None) -> Samples:
    return read_arrays(str(path), _load_arrays(path, reading.ignore), reading, {}, expected)


def read_arrays(
    source: str,
    arrays: Mapping[str, Array],
    reading: Reading,
    images: Mapping[str, Column],
    expected: Expected | None = None,
) -> Samples:
    """Read an array for each modality and role, beside any modalities of images."""
    plan = plan_arrays(source, arrays, reading, expected)
    not_input = plan.having("label", "follow-up", "class", "group", "split")
    meta: dict[str, Array] = {decision.role: arrays[decision.name] for decision in not_input}
    arrays = {name: arrays[name] for name in plan.columns("table", "signal", "image")}
    if not arrays and not images:
        raise UserError(f"{source} has no modality. Add an array beside 'label'.")
    rows = {name: array.shape[:1] for name, array in (arrays | meta).items() if name != "class"}
    rows |= {name: (len(column.values),) for name, column in images.items()}
    if len(set(rows.values())) > 1 or () in rows.values():
        listed = ", ".join(f"'{name}' has {math.prod(shape)}" for name, shape in rows.items())
        raise UserError(f"{source}: every array needs one row per sample, but {listed}.")
    columns = dict(images)
    for decision in plan.having("table", "signal", "image"):
        name, array = decision.name, arrays[decision.name]
        if decision.role == "image":
            is_colour_first = array.ndim == 4 and array.shape[3] > 4
            columns[name] = image_column(
                name, np.moveaxis(array, 1, 3) if is_colour_first else array, reading
            )
            continue
        if codes := missing_numbers(name, reading):
            array = np.where(np.isin(array, codes), np.float32("nan"), array)
        columns[name] = Column.of_array(array)
    numbers = np.arange(*max(rows.values()))
    places = Numbered([f"{source}, row "], numbers)
    problems = absent_roles(source, plan.decisions, reading)
    test = None
    if "split" in meta:
        sides = _as_words(meta["split"]).map(side_of)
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
        outcomes=_durations(source, meta["follow-up"]) if "follow-up" in meta else None,
        problems=problems,
        plan=plan,
    )


def image_column(name: str, images: Any, reading: Reading) -> Column:
    """A modality of arrays or PIL images, with None for a gap."""

    def media(image: Any) -> Media:
        if not isinstance(image, Image.Image):
            image = picture(name, np.asarray(image))
        return Media.of(Path(name), reading, encoded(image))

    return Column.of_items("image", [None if image is None else media(image) for image in images])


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
        problems += roles.merged_labels(source, words.texts)
        missing = roles.missing_labels("label", reading)
        parsed = [parse_labels(text, reading.multi_label) for text in words.texts]
        known = [() if "".join(labels).casefold() in missing else labels for labels in parsed]
        return words.spread(known), reading.multi_label
    names = _as_words(meta.get("class", np.arange(label.shape[1]))).tolist()
    if label.shape[1:] != (len(names),) or not np.isin(label, (0, 1)).all():
        raise UserError(f"{source}: 'label' must be one label per sample, or 0 and 1 per class.")
    labels = [tuple(sorted(names[index] for index in np.flatnonzero(row))) for row in label]
    return labels, reading.multi_label or any(len(row) != 1 for row in labels)


def _durations(source: str, array: Array) -> Array:
    if array.dtype.kind not in "fiu" or array.size != len(array):
        raise UserError(f"{source}: the array of durations must be one number per sample.")
    return array.ravel().astype("f8")


def _load_arrays(path: Path, ignore: list[str]) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            _check_sizes(path, archive, ignore)
        with np.load(path) as file:
            return {name: np.asarray(file[name]) for name in file if not is_ignored(name, ignore)}
    except MemoryError:
        raise UserError(f"{path} does not fit into this machine's free memory.") from None
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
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
