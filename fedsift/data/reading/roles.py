"""Reading the columns that are not input: a sample's label, group and side of the split."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from fedsift.common.records import Array
from fedsift.data.formats.categories import categories_in
from fedsift.data.formats.cells import Words
from fedsift.data.formats.names import normal, parse_labels
from fedsift.data.formats.sheet import Sheet
from fedsift.data.planning.expected import Expected
from fedsift.data.planning.roles import side_of
from fedsift.data.samples import Labels, Problem
from fedsift.schema.agreement import letters_of
from fedsift.values import Reading, ReadingPlan


@dataclass
class Roles:
    """A sheet's label, group and split columns, where it has them."""

    label: Words | None
    """Each cell's labels are joined by line breaks."""
    group: Words | None
    side: Words | None
    multi_label: bool = False

    def labels(self, rows: Array) -> list[Labels]:
        if self.label is None:
            return [()] * len(rows)
        parsed = [tuple(text.split("\n")) if text else () for text in self.label.texts]
        return [parsed[code] for code in self.label.codes[rows].tolist()]


def read_roles(sheet: Sheet, plan: ReadingPlan, expected: Expected | None) -> Roles:
    """To predict needs no labels, so then no fault of theirs is reported."""
    if expected and not expected.needs_labels:
        sheet = sheet.take(np.arange(len(sheet)))
    label, group, split = plan.column("label"), plan.column("group"), plan.column("split")
    if not label:
        labels = _read_classes(sheet, plan.columns("class"))
    elif sheet.reading.task == "regression":
        labels = _read_numbers(sheet, label)
    else:
        labels = _read_labels(sheet, label)
    has_several = labels and any("\n" in text for text in labels.texts)
    return Roles(
        label=labels,
        group=sheet.words(group) if group else None,
        side=_read_sides(sheet, split) if split else None,
        multi_label=bool(labels and (sheet.reading.multi_label or has_several)),
    )


def _read_classes(sheet: Sheet, names: list[str]) -> Words | None:
    """Read labels from a column for each class."""
    if not names:
        return None
    labels = np.full(len(sheet), "", object)
    for name in sorted(names):
        words = categories_in(sheet, name)
        has_class = words.where(lambda text: text in ("1", "yes", "x", "checked"))
        lacks_class = words.where(lambda text: text in ("0", "no", "", "unchecked"))
        for row in np.flatnonzero(~has_class & ~lacks_class)[:1000].tolist():
            sheet.complain(row, f"the class column '{name}' holds '{words[row]}'. Write 0 or 1.")
        labels[has_class] += f"{name}\n"
    return Words.of(labels).map(str.rstrip)


def _read_numbers(sheet: Sheet, name: str) -> Words:
    """Read labels as any column of numbers is read, and spell them as Python does."""
    distinct, codes = np.unique(sheet.numbers(name), return_inverse=True)
    return Words(["" if np.isnan(number) else str(number) for number in distinct], codes)


def _read_labels(sheet: Sheet, name: str) -> Words:
    reading = sheet.reading
    words = sheet.words(name)
    sheet.problems += merged_labels(str(sheet.path), words.texts)
    missing = missing_labels(name, reading)

    def parsed(text: str) -> str:
        if text.casefold() in missing:
            return ""
        return "\n".join(parse_labels(text.replace("\n", " "), reading.multi_label))

    return _in_one_spelling(sheet, words.map(parsed))


def _in_one_spelling(sheet: Sheet, labels: Words) -> Words:
    """Merge labels that differ only in case, spaces or a final point.

    A rare spelling of a word is a slip. Any other may be a class of its own, and is a fault.
    """
    counts = dict(zip(labels.texts, labels.counts.tolist(), strict=True))
    commonest: dict[str, str] = {}
    usual = {}
    for label in sorted(counts, key=lambda label: -counts[label]):
        other = usual[label] = commonest.setdefault(letters_of(label), label)
        if other == label:
            continue
        is_slip = len(other) > 2 and 10 * counts[label] < counts[other] and not sheet.reading.stable
        if is_slip:
            sheet.note(f"the label {label!r} is read as {other!r}.")
        else:
            cause = f"the labels {label!r} and {other!r} differ only in case, spaces or a period."
            row = int(np.argmax(labels.codes == labels.texts.index(label)))
            sheet.complain(row, f"{cause} Use one spelling.")
    return labels.map(usual.__getitem__)


def _read_sides(sheet: Sheet, name: str) -> Words | None:
    """Read each row's side of the split. None if the column is empty."""
    words = sheet.words(name)
    if not words.filled:
        return None
    sides = words.map(side_of)
    for row in np.flatnonzero(~sides.present)[:1000].tolist():
        sheet.complain(row, f"split is '{words[row]}'. Write train or test.")
    return sides


def missing_labels(column: str, reading: Reading) -> set[str]:
    """The codes that mean no label. One for all columns, such as 0 or 9, may well be a class."""
    pairs = (entry.casefold().rpartition(":") for entry in reading.missing)
    return {code.strip() for name, _, code in pairs if name.strip() in (column, "label")}


def merged_labels(source: str, labels: Collection[str]) -> list[Problem]:
    """Report labels that spell one number in several ways, and so would be one class.

    A spreadsheet makes 250.0 of 250, which is only a doubt. It never also makes 250.00.
    """
    spellings = defaultdict(list)
    for text in labels:
        if whole := re.fullmatch(r"(-?\d+)([.,]0+)?", normal(text).strip()):
            spellings[whole[1]].append(text)
    return [
        Problem(
            source,
            f"the labels {' and '.join(map(repr, sorted(texts)))} would be one class. If they are,"
            " use one spelling; if they are different codes, put a letter before them.",
            fatal=len(set(texts) - {number}) > 1,
            doubt=True,
        )
        for number, texts in spellings.items()
        if len(texts) > 1
    ]


def held_out(sides: Words, reading: Reading, scored: Words | None = None) -> Array:
    """Mark the test samples; where there are none, the validation samples. Others are trained on.

    Under epsilon both are held out, or one test sample would decide on all validation samples.
    `scored` are the sides of those that have a label, if not all count.
    """
    if reading.stable:
        return sides.where(lambda side: side in ("test", "val"))
    counted = sides if scored is None else scored
    test_side = "test" if "test" in counted.texts else "val"
    return sides.where(lambda side: side == test_side)
