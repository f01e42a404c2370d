"""Which columns or arrays are not input: a sample's site, label, group and side of the split."""

import re
import unicodedata
from collections.abc import Collection

from fedsift.common.words import is_named
from fedsift.data.samples import Problem
from fedsift.values import Decision, Reading, Role

_SIDES = {
    "train": "train|training|trn",
    "val": "val|valid|validation|validate|validating|dev|tune|tuning",
    "test": "test|testing|tst|eval|evaluation|holdout|heldout|hold.out|held.out",
}
_FILLER = r"(?:seg|img|images?|data|dataset|set|split|part|files|folder|\d+|[-_. ])*"
"""What may stand around a side's name, as in seg_train or test-set."""
_IMPLIED_LABELS = {"anomaly": ["anomaly", "is_anomaly", "fault", "is_fault"]}
"""By task: other names of the label's column."""


def plan_roles(names: Collection[str], reading: Reading) -> list[Decision]:
    """For each role, the first of its names that is here. A column that it displaces is unused."""
    decisions = [
        Decision(role="class", name=name, reason="a setting names it", setting="class-columns")
        for name in names
        if is_named(name, reading.class_columns)
    ]
    for role, declared in _declared_names(reading).items():
        is_input = role == "group" and role in map(str.casefold, reading.categories)
        usual = [] if role in ("site", "follow-up") or is_input else [role]
        implied = _IMPLIED_LABELS.get(reading.task, []) if role == "label" else []
        candidates = map(str.casefold, [*declared, *usual, *implied])
        present = [name for name in candidates if name in names]
        if role == "label" and any(decision.role == "class" for decision in decisions):
            present = []
        setting = _setting_of(role)
        if present:
            reason = "its name" if present[0] in (role, *implied) else "a setting names it"
            decisions.append(Decision(role=role, name=present[0], reason=reason, setting=setting))
        if usual and role in names and present[:1] != usual:
            reason = "another takes its place"
            decisions.append(Decision(role="unused", name=role, reason=reason, setting=setting))
    return decisions


def without_labels(reading: Reading) -> Reading:
    """A reading under which no label or split cuts a recording."""
    implied = _IMPLIED_LABELS.get(reading.task, [])
    unused = ["label", "split", *implied, *reading.label_column, *reading.split_column]
    return reading.but(ignore=[*reading.ignore, *unused], label_column=[], split_column=[])


def ignored(names: Collection[str]) -> list[Decision]:
    reason = "a setting names it"
    return [Decision(role="unused", name=name, reason=reason, setting="ignore") for name in names]


def absent_roles(source: str, decisions: Collection[Decision], reading: Reading) -> list[Problem]:
    """A doubt for each role whose column a setting names, but which is not present."""
    present = {"site", *(decision.role for decision in decisions)}
    return [
        Problem.doubting(
            source, f"it has no column '{names[0]}', which '{_setting_of(role)}' names."
        )
        for role, names in _declared_names(reading).items()
        if names and role not in present
    ]


def _declared_names(reading: Reading) -> dict[Role, list[str]]:
    return {
        "site": reading.site_column,
        "label": reading.label_column,
        "group": reading.group_column,
        "split": reading.split_column,
        "follow-up": reading.duration_column,
    }


def _setting_of(role: Role) -> str:
    return "duration-column" if role == "follow-up" else f"{role}-column"


def side_of(text: str) -> str:
    """'train', 'val' or 'test' for any usual spelling, and otherwise nothing."""
    folded = unicodedata.normalize("NFKC", text).strip().casefold()
    if len(folded) >= 30:
        return ""
    for side, spellings in _SIDES.items():
        if re.fullmatch(f"{_FILLER}({spellings}){_FILLER}", folded):
            return side
    return ""
