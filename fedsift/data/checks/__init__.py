"""What is wrong with one site's samples: every problem at once, each with its place."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fedsift import limits
from fedsift.common.records import Array
from fedsift.common.words import counted
from fedsift.data.checks import false_scores, outcomes, outliers, within_site
from fedsift.data.columns import Column
from fedsift.data.formats.images import read_image
from fedsift.data.formats.media import read_audio
from fedsift.data.numbering import jointly_numbered, numbered
from fedsift.data.samples import Problem, Samples
from fedsift.errors import UserError

_MASK_NAME = re.compile(r"[_\-. ](mask|masks|seg|segmentation|gt)([_\-. ]?\d+)?$", re.IGNORECASE)
MOST_SHOWN = 50
"""Problems in one error message."""
MOST_PLACES = 1000
"""Places at which one kind of fault is named."""
NO_LABELS = (
    "no site has labels to train on. Add a 'label' column or array, or set label-column, or put"
    " files in class folders; and mark some samples as train. If these are one site's class"
    " folders, set folders=label. To learn from normal samples alone, set task=anomaly."
)


def readable(samples: Samples) -> list[Problem]:
    """The problems that would stop even a prediction."""
    problems = [*samples.problems, *_over_limits(samples)]
    if any(problem.fatal for problem in problems):
        return problems
    problems += empty(samples)
    for name, column in samples.columns.items():
        if column.kind in ("signal", "table"):
            cause = f"'{name}' holds infinity or a number above 1e14."
            rows = _rows_too_large(column)[:MOST_PLACES]
            problems += [Problem(samples.where(row), cause) for row in rows]
    return problems


def empty(samples: Samples) -> list[Problem]:
    """A problem for each sample that has no modality."""
    if not samples.columns:
        return []
    cause = "the sample has no modality at all. Fill it in or remove it."
    rows = np.flatnonzero(~samples.present)[:MOST_PLACES].tolist()
    return [Problem(samples.where(row), cause, rows=(row,)) for row in rows]


def _rows_too_large(column: Column) -> list[int]:
    if column.dense:
        beyond = (column.values > 1e14) | (column.values < -1e14)
        return np.unique(np.nonzero(beyond)[0]).tolist() if beyond.any() else []
    rows = np.flatnonzero(column.present).tolist()
    return [row for row in rows if (np.abs(column.values[row]) > 1e14).any()]


def inspect(samples: Samples, accept: Sequence[str] = ()) -> list[Problem]:
    """The problems that matter for training. Decodes every file, one at a time."""
    problems = [*readable(samples), *_label_problems(samples)]
    problems += outcomes.problems(samples, accept)
    if any(_over_limits(samples)):
        return problems
    contents = []
    has_content = np.zeros(len(samples), bool)
    for column in samples.columns.values():
        if column.kind in ("image", "audio"):
            digests, file_problems = _decode(samples, column, find_masks=True)
            contents.append(numbered(digests))
            has_content |= np.array([bool(digest) for digest in digests], bool)
            problems += file_problems
        else:
            contents.append(column.copies)
            has_content |= column.present
    copies = jointly_numbered(contents, len(samples))
    problems += _duplicates(samples, copies, np.flatnonzero(has_content & samples.labelled))
    problems += outliers.wild_cells(samples)
    if not any(problem.fatal for problem in problems):
        problems += within_site.doubts(samples)
        problems += false_scores.within(samples, accept)
    return problems


def undecodable(samples: Samples) -> list[Problem]:
    """A problem for each image or sound that cannot be decoded."""
    problems = []
    for column in samples.columns.values():
        if column.kind in ("image", "audio"):
            problems += _decode(samples, column, find_masks=False)[1]
    return problems


def refuse(problems: Iterable[Problem]) -> None:
    """Raise one UserError for all the fatal problems, if there are any."""
    fatal = [str(problem) for problem in problems if problem.fatal]
    lines = fatal[:MOST_SHOWN]
    if len(fatal) > MOST_SHOWN:
        lines.append(f"... and {len(fatal) - MOST_SHOWN} more; `fedsift check` lists them all.")
    if lines:
        raise UserError("\n".join(lines))


def condensed(notes: Iterable[Problem]) -> list[str]:
    """One line for all the notes that differ only in their place and their numbers."""
    alike = defaultdict(list)
    for note in notes:
        alike[re.sub(r"('[^' ]*')|-?\d[\d.]*", r"\1", note.cause)].append(note)
    return [
        f"{first} (Likewise in {counted(len(rest), 'more place')}.)" if rest else str(first)
        for first, *rest in alike.values()
    ]


def _over_limits(samples: Samples) -> Iterator[Problem]:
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


def _label_problems(samples: Samples) -> Iterator[Problem]:
    unlabelled = len(samples.unlabelled_rows)
    if not len(samples):
        if not any(problem.fatal for problem in samples.problems):
            yield Problem(samples.source, "it has no samples to train on or to score. Add some.")
    elif not len(samples.train_rows):
        role = "has no labels to train on" if unlabelled else "has only test samples"
        hint = "" if samples.classes else " If it has labels, set label-column to their name."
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


def _decode(
    samples: Samples, column: Column, find_masks: bool
) -> tuple[list[bytes], list[Problem]]:
    """Decode a column's files. Returns their contents' digests, and the bad files' problems."""
    digests = [b""] * len(samples)
    faults = {}
    black_and_white = set()
    for row in np.flatnonzero(column.present).tolist():
        try:
            if column.kind == "audio":
                content = read_audio(column.values[row], 16_000).tobytes()
            else:
                image = read_image(column.values[row])
                content = image.tobytes()
                colours = {colour for _, colour in image.getcolors(2) or ()}
                if (0, 0, 0) in colours and colours & {(1, 1, 1), (255, 255, 255)}:
                    black_and_white.add(row)
            digests[row] = hashlib.sha256(content).digest()
        except UserError as error:
            faults[row] = str(error)
        except OSError as error:
            faults[row] = f"it cannot be opened: {error.strerror}."
    if find_masks and column.kind == "image":
        for row in _mask_rows(column, black_and_white):
            faults[row] = (
                "it looks like a segmentation mask, which would give the label away."
                " Remove it, or name such files, or their column, in a setting like"
                " ignore=*mask*."
            )
    return digests, [
        Problem(_file_place(samples, column, row), faults[row], rows=(row,))
        for row in sorted(faults)
    ]


def _mask_rows(column: Column, black_and_white: set[int]) -> Iterator[int]:
    """The images that look like segmentation masks, by their names or their two colours."""
    stems = {row: column.values[row].path.stem for row in np.flatnonzero(column.present).tolist()}
    all_stems = set(stems.values())
    among_pictures = len(black_and_white) <= 0.75 * len(stems)
    for row, stem in stems.items():
        named_as_mask = bool(_MASK_NAME.search(stem))
        has_original = named_as_mask and _MASK_NAME.sub("", stem) in all_stems
        if has_original or (row in black_and_white and (named_as_mask or among_pictures)):
            yield row


def _file_place(samples: Samples, column: Column, row: int) -> str:
    """A sample's place, with its file's name if the place does not tell it."""
    media = column.values[row]
    place = samples.where(row)
    if media.content is None and (samples.places or not place.endswith(media.path.name)):
        return f"{place} ({media.path.name})"
    return place


def _duplicates(samples: Samples, copies: Array, rows: Array) -> list[Problem]:
    """Report equal samples among `rows` that differ in their label or their side of the split.

    Short texts, table rows and a resting sensor repeat by nature, so those get one note in all.
    """
    repeats_by_nature = samples.only_text_and_tables or samples.spans is not None
    _, first, inverse = np.unique(copies[rows], return_index=True, return_inverse=True)
    originals = rows[first][inverse]
    relabelled = samples.kinds[rows] != samples.kinds[originals]
    crossing = False if samples.test is None else samples.test[rows] != samples.test[originals]
    conflicts = np.flatnonzero(relabelled | crossing)
    many = len(conflicts) > max(2, len(rows) / 20)
    reported = 1 if repeats_by_nature else MOST_PLACES
    problems = []
    for index in conflicts[:reported].tolist():
        cause = f"it is a duplicate of {samples.where(originals[index])}, "
        remedy = "keep the right one" if relabelled[index] else "remove one"
        cause += (
            "which has another label." if relabelled[index] else "across the train and test split."
        )
        if repeats_by_nature:
            cause += f" Two samples may be equal by chance. If they are the same one, {remedy}."
        else:
            cause += f" {remedy.capitalize()}."
        if repeats_by_nature and len(conflicts) > 1:
            cause += f" ({len(conflicts)} such rows)"
        place = samples.where(rows[index])
        problems.append(Problem(place, cause, fatal=not repeats_by_nature, doubt=many))
    return problems
