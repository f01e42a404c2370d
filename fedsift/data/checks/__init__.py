"""What is wrong with one site's samples: every problem at once, each with its place."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from fedsift import limits
from fedsift.common.records import Array
from fedsift.data.checks import outliers, review
from fedsift.data.formats.images import read_image
from fedsift.data.formats.media import read_audio
from fedsift.data.samples import Column, Problem, Samples, numbered, together
from fedsift.errors import UserError

_MASK_NAME = re.compile(r"[_\-. ](mask|masks|seg|segmentation|gt)([_\-. ]?\d+)?$", re.IGNORECASE)
SHOWN = 50
MOST = 1000
"""Places at which one kind of fault is named."""
NO_LABELS = (
    "no site has labels to train on. Add a 'label' column or array, or put images in class"
    " folders, and mark some samples as train."
)


def readable(samples: Samples) -> list[Problem]:
    """The problems that would stop even a prediction."""
    found = [*samples.problems, *_limits(samples)]
    if any(problem.fatal for problem in found):
        return found
    found += empty(samples)
    for name, column in samples.columns.items():
        if column.kind in ("signal", "table"):
            cause = f"'{name}' holds infinity or a number above 1e14."
            found += [Problem(samples.where(row), cause) for row in _too_large(column)[:MOST]]
    return found


def empty(samples: Samples) -> list[Problem]:
    present = np.any([column.present for column in samples.columns.values()], axis=0)
    cause = "the sample has no modality at all. Fill it in or remove it."
    rows = np.flatnonzero(~present)[:MOST].tolist() if samples.columns else []
    return [Problem(samples.where(row), cause, rows=(row,)) for row in rows]


def _too_large(column: Column) -> list[int]:
    if column.dense:
        beyond = (column.values > 1e14) | (column.values < -1e14)
        return np.unique(np.nonzero(beyond)[0]).tolist() if beyond.any() else []
    rows = np.flatnonzero(column.present).tolist()
    return [row for row in rows if (np.abs(column.values[row]) > 1e14).any()]


def inspect(samples: Samples) -> list[Problem]:
    """The problems that matter for training. Decodes every file, one at a time."""
    found = [*readable(samples), *_labels(samples)]
    if any(True for _ in _limits(samples)):
        return found
    contents, readable_rows = [], np.zeros(len(samples), bool)
    for column in samples.columns.values():
        if column.kind in ("image", "audio"):
            digests, problems = _decode(samples, column, masks=True)
            contents.append(numbered(digests))
            readable_rows |= np.array([*map(bool, digests)], bool)
            found += problems
        else:
            contents.append(column.copies)
            readable_rows |= column.present
    copies = together(contents, len(samples))
    found += _duplicates(samples, copies, np.flatnonzero(readable_rows & samples.labelled))
    if any(problem.fatal for problem in found):
        return [*found, *outliers.wild_cells(samples)]
    return [*found, *outliers.wild_cells(samples), *review.within(samples)]


def undecodable(samples: Samples) -> list[Problem]:
    columns = [c for c in samples.columns.values() if c.kind in ("image", "audio")]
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
        alike[re.sub(r"('[^' ]*')|-?\d[\d.]*", r"\1", note.cause)].append(note)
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
        hint = " If it has labels, set label-column to their name." * (not samples.classes)
        cause = f"it {role}, so it will take what other sites have learned.{hint}"
        yield Problem(samples.source, cause, fatal=False, doubt=bool(hint))
    elif unlabelled:
        yield Problem(samples.source, f"{unlabelled} samples have no label.", fatal=False)
    if samples.multi_label:
        return
    for label in samples.classes:
        if label.lower() in ("na", "n/a", "#n/a", "nan", "null", "?"):
            cause = (
                f"'{label}' is read as a class. If it means no label, set missing=label:{label}."
            )
            yield Problem.doubting(samples.source, cause)
    if joined := [label for label in samples.classes if re.search("[|;]", label)]:
        cause = f"'{joined[0]}' is read as one class. If it means several, set multi-label=true."
        yield Problem.doubting(samples.source, cause)
    yield from _measurements(samples)


def _measurements(samples: Samples) -> Iterator[Problem]:
    """Codes with decimals repeat, and lie far apart. Whole numbers may always be classes."""
    texts = [
        c.replace(",", ".") for c in samples.classes if re.fullmatch(r"-?\d+([.,]\d+)?(e-?\d+)?", c)
    ]
    if len(texts) < max(10, 0.9 * len(samples.classes)):
        return
    values, counts = np.unique(np.array(texts, float)), np.bincount(samples.kinds[samples.labelled])
    single, decimals = np.sum(counts == 1) / len(texts), np.mean(values % 1 > 0) > 0.3
    dense = len(values) >= 30 and np.ptp(values) < 3 * len(values) * np.diff(values).min()
    cause = (
        f"its {len(texts)} labels, from {values[0]:g} to {values[-1]:g}, look like measurements,"
        " and fedsift predicts classes. Sort them into a few named ranges; or set label-column;"
        " or, if they are codes, put a letter before each."
    )
    if decimals and (single >= 0.5 or dense):
        yield Problem(samples.source, cause)
    elif single >= 0.5 or (dense and single >= 0.05 and counts.max() > 3):
        yield Problem.doubting(samples.source, cause)


def _decode(samples: Samples, column: Column, masks: bool) -> tuple[list[bytes], list[Problem]]:
    """Digests of the decoded content, and the files that are unreadable or are masks."""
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
        except OSError as error:
            faults[row] = f"it cannot be opened: {error.strerror}."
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
        Problem(_file_place(samples, column, row), faults[row], rows=(row,))
        for row in sorted(faults)
    ]


def _file_place(samples: Samples, column: Column, row: int) -> str:
    media, place = column.values[row], samples.where(row)
    named = media.content is None and (samples.places or not place.endswith(media.path.name))
    return place + f" ({media.path.name})" * bool(named)


def _duplicates(samples: Samples, copies: Array, rows: Array) -> list[Problem]:
    """Short texts, table rows and a resting sensor repeat by nature, so those are only noted."""
    plain = all(column.kind in ("text", "table") for column in samples.columns.values())
    natural = plain or samples.spans is not None
    _, first, which = np.unique(copies[rows], return_index=True, return_inverse=True)
    twins = rows[first][which]
    relabelled = samples.kinds[rows] != samples.kinds[twins]
    crossing = False if samples.test is None else samples.test[rows] != samples.test[twins]
    odd, found = np.flatnonzero(relabelled | crossing), []
    for at in odd[: 1 if natural else MOST].tolist():
        cause = f"it is a duplicate of {samples.where(twins[at])}, " + (
            "which has another label. Keep the right one."
            if relabelled[at]
            else "across the train and test split. Remove one."
        )
        cause += f" ({len(odd)} such rows)" * (natural and len(odd) > 1)
        many = len(odd) > max(2, len(rows) / 20)
        found.append(Problem(samples.where(rows[at]), cause, fatal=not natural, doubt=many))
    return found
