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


@dataclass
class Roles:
    label: Words | None
    """Each cell's labels are joined by line breaks."""
    group: Words | None
    side: Words | None
    columns: set[str]

    def labels(self, rows: Array) -> list[Labels]:
        if self.label is None:
            return [()] * len(rows)
        parsed = [tuple(text.split("\n")) if text else () for text in self.label.texts]
        return [parsed[code] for code in self.label.codes[rows].tolist()]


def _asked(reading: Reading) -> dict[str, list[str]]:
    return {
        "label": reading.label_column,
        "group": reading.group_column,
        "split": reading.split_column,
    }


def role_names(names: Collection[str], reading: Reading) -> dict[str, str]:
    """For each role, the first of its names that is here."""
    found = {
        role: next((name for name in map(str.casefold, [*wanted, role]) if name in names), "")
        for role, wanted in _asked(reading).items()
    }
    return {role: name for role, name in found.items() if name}


def absent_roles(source: str, found: Collection[str], reading: Reading) -> list[Problem]:
    return [
        Problem.doubting(source, f"it has no column '{names[0]}', which '{role}-column' names.")
        for role, names in _asked(reading).items()
        if names and role not in found
    ]


def read_roles(sheet: Sheet) -> Roles:
    reading, names = sheet.reading, role_names(sheet.names, sheet.reading)
    sheet.problems += absent_roles(str(sheet.path), names, reading)
    for role, name in names.items():
        if name != role and role in sheet.names:
            sheet.note(f"column '{role}' is left out, since '{name}' takes its place.")
    label = group = side = None
    if "label" in names:
        typed = sheet.words(names["label"])
        sheet.problems += merging(str(sheet.path), typed.texts) if not reading.legacy else []
        unknown = unknown_labels(names["label"], reading)
        label = typed.map(
            lambda text: "\n".join(
                parse_labels(
                    text.replace("\n", " ") * (text.casefold() not in unknown), reading.multi_label
                )
            )
        )
    if "group" in names:
        group = sheet.words(names["group"])
    if "split" in names and (typed := sheet.words(names["split"])).filled:
        side = typed.map(side_of)
        for row in np.flatnonzero(~side.present)[:1000].tolist():
            sheet.complain(row, f"split is '{typed[row]}'. Write train or test.")
    return Roles(label, group, side, {"label", "group", "split", *names.values()})


def unknown_labels(column: str, reading: Reading) -> set[str]:
    """Only a code that is declared for this very column. Elsewhere 0 or 9 may mean missing."""
    pairs = (entry.casefold().rpartition(":") for entry in reading.missing)
    return {code.strip() for name, _, code in pairs if name.strip() in (column, "label")}


def merging(source: str, typed: Collection[str]) -> list[Problem]:
    """Spellings that are one number. A spreadsheet makes 250.0 of 250, but never also 250.00."""
    spellings = defaultdict(list)
    for text in typed:
        if whole := re.fullmatch(r"(-?\d+)([.,]0+)?", normal(text).strip()):
            spellings[whole[1]].append(text)
    return [
        Problem(
            source,
            f"the labels {' and '.join(map(repr, sorted(texts)))} would be one class. If they are,"
            " use one spelling; if they are different codes, put a letter before them.",
            fatal=len({*texts} - {number}) > 1,
            doubt=True,
        )
        for number, texts in spellings.items()
        if len(texts) > 1
    ]


def side_of(text: str) -> str:
    """'train', 'val' or 'test' for any usual spelling, and otherwise nothing."""
    spelled = unicodedata.normalize("NFKC", text).strip().casefold()
    matches = (
        s for s, words in _SIDES.items() if re.fullmatch(f"{_FILLER}({words}){_FILLER}", spelled)
    )
    return next(matches, "") if len(spelled) < 30 else ""


def held_out(sides: Words, reading: Reading, scored: Words | None = None) -> Array:
    """The test samples; where there are none, the validation samples. Others are trained on.

    Under epsilon both are held out, or one test sample would decide on all validation samples.
    `scored` are the sides of those that have a label, if not all count.
    """
    if reading.stable:
        return sides.where(("test", "val").__contains__)
    named = (sides if scored is None else scored).texts
    return sides.where(("test" if "test" in named else "val").__eq__)
