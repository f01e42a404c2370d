"""Telling a column of identifiers, which is no input, and may show a patient with several rows."""

import re

import numpy as np

from fedsift.common.records import Array
from fedsift.data.formats.cells import Words
from fedsift.data.formats.sheet import Sheet
from fedsift.data.samples import SHARED_PATIENTS, Problem

_PERSONAL = re.compile(
    r"((first|last|given|family|sur|full|middle|maiden|nick|user|patient|pat|pt|client)_?)?name"
    r"(_?(first|last|given|family|middle))?"
    r"|(.*_)?(e_?mail|(tele)?phone|address|street|mrn|ssn|nhs_?(no|number)|dob|u?uid|id)"
    r"|(patient|subject|participant|person|record|case|study|visit|encounter|accession"
    r"|pat|pt|client|chart|medical_record|hospital|account|insurance)"
    r"(_?(id|no|nr|nbr|num|number|code|key))"
    r"|patient|subject|participant|pid|index|row|birth_?(date|day)|date_of_birth"
)
EMAIL = re.compile(r"\S+@\S+\.\w+")


def is_personal(name: str) -> bool:
    """Whether a header names an identifier or a personal detail."""
    return bool(_PERSONAL.fullmatch(re.sub(r"[\W_]+", "_", name).strip("_")))


def is_numbering(name: str, values: Array) -> bool:
    """Whether these are whole numbers under an id's name, or all differ and are close, rising,
    or of seven digits or more."""
    values = values[~np.isnan(values)]
    if not len(values) or (values % 1).any():
        return False
    distinct = len(np.unique(values))
    if is_personal(name):  # but for a small code, such as admission_type_id
        return bool(distinct >= min(10, len(values) / 2) or values.max() >= 1000)
    if distinct < max(30, len(values)):
        return False
    are_long = values.min() >= 1e6 and values.max() < 10 * values.min()
    return bool(are_long or np.ptp(values) < 3 * distinct or (np.diff(values) > 0).all())


def are_codes(words: Words) -> bool:
    """Whether words are serial codes, or mostly differ."""
    distinct = len(words.filled)
    is_serial = distinct >= 20 and words.mostly(re.compile(r"[a-z]*[-_]?\d{3,}").fullmatch)
    return is_serial or (distinct >= 10 and distinct > words.present.sum() / 2)


def repeats(words: Words) -> bool:
    """Whether several identifiers come again, in more rows than a slip would explain."""
    distinct, filled = len(words.filled), int(words.present.sum())
    return distinct > 1 and filled - distinct > max(2, filled / 50)


def ungrouped(sheet: Sheet, name: str, sign: str) -> Problem:
    cause = (
        f"column '{name}' {sign}, so a patient may be on both sides of the split."
        f" Set group-column={name} if it names a patient, or else ignore={name}."
    )
    is_meant = SHARED_PATIENTS in sheet.reading.accept
    return Problem.unless(is_meant, str(sheet.path), cause, SHARED_PATIENTS)


def patient_by_likeness(sheet: Sheet, names: list[str]) -> str:
    """The column, under any name, whose rows of one value are as alike as one patient's are.

    They are set against the rows of the next value, which a mere measurement leaves as alike.
    """
    sheet = sheet.take(np.arange(min(len(sheet), 2000)))
    columns = {name: sheet.plain(name) for name in names[:60]}
    numbers = {name: values for name, values in columns.items() if values is not None}
    ratios = {}
    for name, values in columns.items():
        keys = sheet.words(name).codes if values is None else values
        distinct = len(np.unique(keys))
        others = [numbers[other] for other in numbers if other != name]
        is_candidate = max(10, len(keys) / 20) <= distinct <= len(keys) / 1.5
        if len(others) < 2 or not is_candidate or (keys % 1).any():
            continue
        order = np.argsort(keys, kind="stable")
        steps = np.nan_to_num(np.abs(np.diff(np.transpose(others)[order], axis=0)))
        is_within = np.diff(keys[order]) == 0
        within, across = steps[is_within & steps.any(axis=1)], steps[~is_within]
        if len(within) >= distinct / 2 and across.any():
            varying = across.any(axis=0)
            ratios[name] = np.median(within.mean(axis=0)[varying] / across.mean(axis=0)[varying])
    alike = [name for name, ratio in ratios.items() if ratio < 0.3]
    return min(alike, key=ratios.__getitem__, default="")
