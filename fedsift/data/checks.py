"""What is wrong with one site's samples: every problem at once, each with its place."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from fedsift import limits
from fedsift.data import outliers
from fedsift.data.media import read_audio, read_image
from fedsift.data.samples import Column, Problem, Samples
from fedsift.errors import UserError

_MASK_NAME = re.compile(r"[_\-. ](mask|masks|seg|segmentation|gt)([_\-. ]?\d+)?$", re.IGNORECASE)
SHOWN = 50
NO_LABELS = (
    "no site has labels to train on. Add a 'label' column or array, or use class folders, and mark"
    " some samples as train."
)


def readable(samples: Samples) -> list[Problem]:
    """The problems that would stop even a prediction."""
    found = [*samples.problems, *_limits(samples)]
    if any(problem.fatal for problem in found):
        return found
    present = np.any([column.present for column in samples.columns.values()], axis=0)
    cause = "the sample has no modality at all. Fill it in or remove it."
    found += [Problem(samples.where(row), cause) for row in np.flatnonzero(~present).tolist()]
    for name, column in samples.columns.items():
        if column.kind in ("signal", "table"):
            cause = f"'{name}' holds infinity or a number above 1e14."
            found += [Problem(samples.where(row), cause) for row in _too_large(column)]
    return found


def _too_large(column: Column) -> list[int]:
    if column.dense:
        return np.unique(np.nonzero(np.abs(column.values) > 1e14)[0]).tolist()
    rows = np.flatnonzero(column.present).tolist()
    return [row for row in rows if (np.abs(column.values[row]) > 1e14).any()]


def inspect(samples: Samples) -> list[Problem]:
    """The problems that matter for training. Decodes every file, one at a time."""
    found = [*readable(samples), *_labels(samples)]
    if any(True for _ in _limits(samples)):
        return found
    contents = []
    for column in samples.columns.values():
        digests, problems = _decode(samples, column, masks=True)
        contents.append(digests)
        found += problems
    return [
        *found,
        *outliers.wild_cells(samples),
        *_duplicates(samples, zip(*contents, strict=True)),
    ]


def undecodable(samples: Samples) -> list[Problem]:
    columns = samples.columns.values()
    return [problem for column in columns for problem in _decode(samples, column, masks=False)[1]]


def refuse(problems: Iterable[Problem]) -> None:
    """Raise one UserError for all the fatal problems, if there are any."""
    if fatal := [str(problem) for problem in problems if problem.fatal]:
        more = [f"... and {len(fatal) - SHOWN} more; `fedsift check` lists them all."]
        raise UserError("\n".join(fatal[:SHOWN] + more * (len(fatal) > SHOWN)))


def condensed(notes: Iterable[Problem]) -> list[str]:
    """One line for all the notes that differ only in their place and their numbers."""
    alike = defaultdict(list)
    for note in notes:
        alike[re.sub(r"\d+", "", note.cause)].append(note)
    return [
        f"{first} (Likewise in {len(rest)} more places.)" if rest else str(first)
        for first, *rest in alike.values()
    ]


def _limits(samples: Samples) -> Iterator[Problem]:
    channels = [name for column in samples.columns.values() for name in column.channels]
    names = [*samples.classes, *samples.columns, *channels]
    for what, count, limit in (
        ("samples", len(samples), limits.SAMPLES),
        ("classes", len(samples.classes), limits.CLASSES),
        ("modalities", len(samples.columns), limits.MODALITIES),
        ("channels", len(channels), limits.CHANNELS),
        ("characters in one name", max(map(len, names), default=0), limits.NAME_LENGTH),
    ):
        if count > limit:
            yield Problem(samples.source, f"it has {count} {what}; the limit is {limit}.")


def _labels(samples: Samples) -> Iterator[Problem]:
    unlabelled = len(samples.unlabelled_rows)
    if not len(samples):
        if not any(problem.fatal for problem in samples.problems):
            yield Problem(samples.source, "it has no samples to train on or to score. Add some.")
    elif not len(samples.train_rows):
        role = "has no labels to train on" if unlabelled else "has only test samples"
        hint = " A column or array of labels must be called 'label'." * (not samples.classes)
        cause = f"it {role}, so it will take what other sites have learned.{hint}"
        yield Problem(samples.source, cause, fatal=False)
    elif unlabelled:
        yield Problem(samples.source, f"{unlabelled} samples have no label.", fatal=False)
    if samples.multi_label:
        return
    for label in samples.classes:
        if label.lower() in ("na", "n/a", "#n/a", "nan", "null", "?"):
            cause = f"'{label}' is read as a class. If it means no label, leave those cells empty."
            yield Problem(samples.source, cause, fatal=False)
    if joined := [label for label in samples.classes if re.search("[|;]", label)]:
        cause = f"'{joined[0]}' is read as one class. If it means several, set multi-label=true."
        yield Problem(samples.source, cause, fatal=False)


def _decode(samples: Samples, column: Column, masks: bool) -> tuple[list[bytes], list[Problem]]:
    """Digests of the decoded content, and the files that are unreadable or are masks."""
    if column.kind not in ("image", "audio"):
        return column.digests, []
    digests, faults, two_tone = [b""] * len(samples), {}, set()
    rows = np.flatnonzero(column.present).tolist()
    for row in rows:
        try:
            if column.kind == "audio":
                content = read_audio(column.values[row], 16_000).tobytes()
            else:
                image = read_image(column.values[row])
                content = image.tobytes()
                colours = {colour for _, colour in image.getcolors(2) or ()}
                if (0, 0, 0) in colours and colours & {(1, 1, 1), (255, 255, 255)}:
                    two_tone.add(row)
            digests[row] = hashlib.sha256(content).digest()
        except UserError as error:
            faults[row] = str(error)
    if masks and column.kind == "image":
        stems = {column.values[row].path.stem for row in rows}
        among_pictures = len(two_tone) <= 0.75 * len(rows)
        for row in rows:
            stem = column.values[row].path.stem
            named = bool(_MASK_NAME.search(stem))
            paired = named and _MASK_NAME.sub("", stem) in stems
            if paired or (row in two_tone and (named or among_pictures)):
                faults[row] = (
                    "it looks like a segmentation mask, which would give the label away."
                    " Remove it, or name such files, or their column, in a setting like"
                    " ignore=*mask*."
                )
    return digests, [
        Problem(_file_place(samples, column, row), faults[row]) for row in sorted(faults)
    ]


def _file_place(samples: Samples, column: Column, row: int) -> str:
    return samples.where(row) + (f" ({column.values[row].path.name})" if samples.places else "")


def _duplicates(samples: Samples, contents: Iterable[tuple[bytes, ...]]) -> Iterator[Problem]:
    """Short texts, table rows and a resting sensor repeat by nature, so those are only noted."""
    plain = all(column.kind in ("text", "table") for column in samples.columns.values())
    natural = plain or samples.spans is not None
    copies = defaultdict(list)
    for row, content in enumerate(contents):
        if any(content) and samples.labelled[row]:
            copies[content].append(row)
    found = []
    for first, *others in copies.values():
        for row in others:
            twin = f"it is a duplicate of {samples.where(first)}"
            if samples.labels[row] != samples.labels[first]:
                cause = f"{twin}, which has another label. Keep the right one."
            elif samples.test is not None and samples.test[row] != samples.test[first]:
                cause = f"{twin}, across the train and test split. Remove one."
            else:
                continue
            found.append(Problem(samples.where(row), cause, fatal=not natural))
    if natural and len(found) > 1:
        found = [Problem(found[0].where, f"{found[0].cause} ({len(found)} such rows)", False)]
    yield from found
