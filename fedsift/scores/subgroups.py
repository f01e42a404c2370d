"""The subgroups that the `subgroups` setting names, and the patients in each."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fedsift.common.records import Array
from fedsift.errors import UserError, nearest
from fedsift.schema import frame, tables
from fedsift.values import Schema

MOST = 60


class Subgroup(NamedTuple):
    """The rows in which a channel is at least `low` and under `high`."""

    column: str
    level: str
    modality: str
    position: int
    low: float = 0.5
    high: float = np.inf


def subgroups_of(schema: Schema, settings: Sequence[str]) -> list[Subgroup]:
    """A category or a flag has one for each value. A number is cut at its mean, or as `age:65`."""
    groups = [group for setting in settings for group in _of_column(schema, setting)]
    if len(groups) > MOST:
        raise UserError(f"Setting 'subgroups' makes {len(groups)} of them; the limit is {MOST}.")
    return groups


def memberships(
    groups: Sequence[Subgroup], values: Callable[[str], Array], patients: Array, fewest: int
) -> Array:
    """(rows, subgroups), for each modality's `values`. One with too few patients is left empty.

    So is one more if the rows that are in none of a column's would be few: all but those would give
    them away.
    """
    members = np.zeros((len(patients), len(groups)), bool)
    for index, group in enumerate(groups):
        cells = values(group.modality)[:, group.position]
        members[:, index] = (cells >= group.low) & (cells < group.high)

    def is_few(rows: Array) -> bool:
        return 0 < len(np.unique(patients[rows])) < fewest

    for column in dict.fromkeys(group.column for group in groups):
        indices = [index for index, group in enumerate(groups) if group.column == column]
        for index in sorted(indices, key=lambda index: members[:, index].sum()):
            if is_few(members[:, index]) or is_few(members[:, indices].sum(axis=1) == 0):
                members[:, index] = False
    return members


def _of_column(schema: Schema, setting: str) -> list[Subgroup]:
    columns = {
        column: (name, positions)
        for name, shape in schema.modalities.items()
        if shape.flexible
        for column, positions in tables.by_column(shape.channels).items()
    }
    column, cut = setting.casefold(), ""
    if column not in columns and ":" in column:
        column, _, cut = (part.strip() for part in column.rpartition(":"))
    if column not in columns:
        hint = f" Did you mean '{nearest(column, columns)}'?" if columns else ""
        raise UserError(f"Setting 'subgroups' names '{column}', which is no input column.{hint}")

    modality, positions = columns[column]
    channels, scale = schema.modalities[modality].channels, schema.moments.get(modality)
    categories = [tables.category_of(channels[position]) for position in positions]
    if any(categories):
        pairs = zip(categories, positions, strict=True)
        return [Subgroup(column, level or "yes", modality, position) for level, position in pairs]

    (position,) = positions
    mean = float(scale.mean[position]) if scale else 0.0
    if scale and frame.is_binary(scale)[position] and not cut:
        middle = np.floor(mean) + 0.5
        levels = f"{middle - 0.5:g}", f"{middle + 0.5:g}"
    else:
        middle = _number(cut, setting) if cut else float(f"{mean:.2g}")
        levels = f"under {middle:g}", f"{middle:g} or more"
        middle = np.float32(middle)  # as the cells are
    return [
        Subgroup(column, levels[0], modality, position, -np.inf, middle),
        Subgroup(column, levels[1], modality, position, middle, np.inf),
    ]


def _number(text: str, setting: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise UserError(f"Setting 'subgroups' has '{setting}'. Write a cut as 'age:65'.") from None
