"""The columns that are not input: a sample's label, its group, and its side of the split."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from fedsift.common.records import Array
from fedsift.data.formats.cells import Words
from fedsift.data.formats.names import normal, parse_labels
from fedsift.data.formats.sheet import Sheet
from fedsift.data.samples import Labels, Problem
from fedsift.values import Reading

_SIDES = {
    "train": "train|training|trn",
    "val": "val|valid|validation|validate|validating|dev|tune|tuning",
    "test": "test|testing|tst|eval|evaluation|holdout|heldout|hold.out|held.out",
}
_FILLER = r"(?:seg|img|images?|data|dataset|set|split|part|files|folder|\d+|[-_. ])*"
"""What may stand around a side's name, as in seg_train or test-set."""


@dataclass
class Roles:
    """A sheet's label, group and split columns, where it has them."""

    label: Words | None
    """Each cell's labels are joined by line breaks."""
    group: Words | None
    side: Words | None
    columns: set[str]
    """The names that are taken by roles, and so are not input."""

    def labels(self, rows: Array) -> list[Labels]:
        if self.label is None:
            return [()] * len(rows)
        parsed = [tuple(text.split("\n")) if text else () for text in self.label.texts]
        return [parsed[code] for code in self.label.codes[rows].tolist()]


def _declared_names(reading: Reading) -> dict[str, list[str]]:
    return {
        "label": reading.label_column,
        "group": reading.group_column,
        "split": reading.split_column,
    }


def role_names(names: Collection[str], reading: Reading) -> dict[str, str]:
    """For each role, the first of its names that is here."""
    chosen = {}
    for role, declared in _declared_names(reading).items():
        present = [name for name in map(str.casefold, [*declared, role]) if name in names]
        if present:
            chosen[role] = present[0]
    return chosen


def absent_roles(source: str, present: Collection[str], reading: Reading) -> list[Problem]:
    """A doubt for each role whose column a setting names, but which is not present."""
    return [
        Problem.doubting(source, f"it has no column '{names[0]}', which '{role}-column' names.")
        for role, names in _declared_names(reading).items()
        if names and role not in present
    ]


def read_roles(sheet: Sheet) -> Roles:
    names = role_names(sheet.names, sheet.reading)
    sheet.problems += absent_roles(str(sheet.path), names, sheet.reading)
    for role, name in names.items():
        if name != role and role in sheet.names:
            sheet.note(f"column '{role}' is left out, since '{name}' takes its place.")
    return Roles(
        label=_read_labels(sheet, names["label"]) if "label" in names else None,
        group=sheet.words(names["group"]) if "group" in names else None,
        side=_read_sides(sheet, names["split"]) if "split" in names else None,
        columns={"label", "group", "split", *names.values()},
    )


def _read_labels(sheet: Sheet, name: str) -> Words:
    reading = sheet.reading
    words = sheet.words(name)
    if not reading.legacy:
        sheet.problems += merged_labels(str(sheet.path), words.texts)
    missing = missing_labels(name, reading)

    def parsed(text: str) -> str:
        if text.casefold() in missing:
            return ""
        return "\n".join(parse_labels(text.replace("\n", " "), reading.multi_label))

    return words.map(parsed)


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


def side_of(text: str) -> str:
    """'train', 'val' or 'test' for any usual spelling, and otherwise nothing."""
    folded = unicodedata.normalize("NFKC", text).strip().casefold()
    if len(folded) >= 30:
        return ""
    for side, spellings in _SIDES.items():
        if re.fullmatch(f"{_FILLER}({spellings}){_FILLER}", folded):
            return side
    return ""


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
