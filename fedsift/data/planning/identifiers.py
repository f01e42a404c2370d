"""Telling a column of identifiers, which is no input, and may show a patient with several rows."""

import re

import numpy as np

from fedsift.common.records import Array
from fedsift.data.formats.cells import Words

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
