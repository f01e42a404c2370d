"""One file of a continuous recording: its signals, clock and roles."""

import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path, PurePath

import numpy as np

from fedsift.common.records import Array
from fedsift.data.formats.cells import Words
from fedsift.data.formats.sheet import Sheet
from fedsift.data.reading import channels
from fedsift.data.reading.clocks import Clock, find_clocks
from fedsift.data.reading.roles import Roles, read_roles
from fedsift.data.samples import Problem
from fedsift.errors import UserError


@dataclass
class Stream:
    """A recording, with a (rows, channels) array for each modality."""

    path: Path
    name: PurePath
    """Its path within the site."""
    lines: Array
    """Each row's number in the file."""
    signals: dict[str, Array]
    channels: dict[str, list[str]]
    clock: Clock | None
    roles: Roles
    problems: list[Problem]
    units: dict[str, str]
    """Of the modalities whose headers state one."""
    joined: set[str] = field(default_factory=set)
    """Modalities from other files. They are NaN wherever those were not recording."""
    open_ended: bool = False
    """Whether more rows will come."""
    rate: float = 0.0
    """The rate of earlier rows, in case these are too few to tell it."""

    def note(self, cause: str, doubt: bool = False) -> None:
        self.problems.append(Problem(str(self.path), cause, fatal=False, doubt=doubt))


def read_stream(sheet: Sheet, name: PurePath) -> Stream:
    """Read a sheet as a recording. Each column of numbers that is no clock or role is a channel."""
    legacy = sheet.reading.legacy
    roles = read_roles(sheet)
    names = sorted(set(sheet.names) - roles.columns)
    decimals = [title for title in names if re.fullmatch(r"-?\d+\.\d+(e.\d+)?", title)]
    if decimals and not (roles.label or legacy):
        raise UserError(
            f"{sheet.path}: its first row has the number {decimals[0]}. Give it a header."
        )
    clock, clock_names = find_clocks(sheet, names)
    numeric = _numeric_columns(sheet, [title for title in names if title not in clock_names])
    if legacy:
        modalities = channels.legacy_modalities(numeric)
    else:
        modalities = channels.modalities(numeric, sheet.units, name)
    signals, units = {}, {}
    for modality, columns in modalities.items():
        signals[modality] = np.empty((len(sheet), len(columns)), "f4")
        for position, column in enumerate(columns.values()):
            signals[modality][:, position] = sheet.numbers(column)
        stated = {channels.known_unit(column, sheet.units) for column in columns.values()}
        if len(stated) == 1 and not legacy:
            units[modality] = stated.pop()
    if roles.label:
        _check_spelling(sheet, roles.label)
    return Stream(
        path=sheet.path,
        name=name,
        lines=sheet.lines,
        signals=signals,
        channels={modality: list(columns) for modality, columns in modalities.items()},
        clock=clock,
        roles=roles,
        problems=sheet.problems,
        units=units,
    )


def _numeric_columns(sheet: Sheet, names: list[str]) -> list[str]:
    """Keep the columns of numbers, and raise a doubt about each of the others."""
    numeric = []
    for name in names:
        if sheet.is_numeric(name):
            numeric.append(name)
        else:
            cause = f"column '{name}' is not numbers, so it is no channel and is left out."
            sheet.note(f"{cause} Set ignore={name}, or label-column or group-column.", doubt=True)
    return numeric


def in_one_unit(streams: list[Stream], wanted: dict[str, str]) -> dict[str, str]:
    """Convert each modality to the unit that is wanted, or else to the first that is stated."""
    units = {modality: unit for modality, unit in wanted.items() if unit}
    for stream in streams:
        for modality, unit in stream.units.items():
            if not unit:
                continue
            factor = channels.conversion(unit, units.setdefault(modality, unit))
            if factor != 1:
                stream.signals[modality] *= factor
                stream.note(f"'{modality}' is converted from {unit} to {units[modality]}.")
    return units


def _check_spelling(sheet: Sheet, labels: Words) -> None:
    """Complain of labels that differ from a commoner one only in case, spaces or a final point.

    A slip in a few rows makes no window of its own, so no later check would see it.
    """
    commonest: dict[str, str] = {}
    for code in np.argsort(-labels.counts, kind="stable").tolist():
        label = labels.texts[code].replace("\n", "|")
        folded = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        usual = commonest.setdefault("".join(folded.split()), label)
        if usual != label:
            cause = f"the label '{label}' is elsewhere '{usual}'. Use one spelling."
            sheet.complain(int(np.argmax(labels.codes == code)), cause)
