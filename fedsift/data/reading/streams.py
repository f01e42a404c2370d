"""One file of a continuous recording, and joining the files of several sensors by their clocks."""

import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path, PurePath

import numpy as np

from fedsift.common.records import Array
from fedsift.data.formats.cells import Words
from fedsift.data.formats.sheet import Sheet
from fedsift.data.reading import channels
from fedsift.data.reading.clocks import GAP, Clock, find_clocks
from fedsift.data.reading.roles import Roles, read_roles
from fedsift.data.samples import Problem
from fedsift.errors import UserError


@dataclass
class Stream:
    path: Path
    name: PurePath
    """Its path within the site."""
    lines: Array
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
    rate: float = 0.0
    """More rows will come; and the rate of earlier ones, in case these are too few to tell."""

    def note(self, cause: str, doubt: bool = False) -> None:
        self.problems.append(Problem(str(self.path), cause, fatal=False, doubt=doubt))


def read_stream(sheet: Sheet, name: PurePath) -> Stream:
    path, reading, roles = sheet.path, sheet.reading, read_roles(sheet)
    names = sorted(set(sheet.names) - roles.columns)
    measured = [n for n in names if re.fullmatch(r"-?\d+\.\d+(e.\d+)?", n)]
    if measured and not (roles.label or reading.legacy):
        raise UserError(f"{path}: its first row has the number {measured[0]}. Give it a header.")
    clock, clocks = find_clocks(sheet, names)
    numeric = []
    for column in (column for column in names if column not in clocks):
        if sheet.is_numeric(column):
            numeric.append(column)
        else:
            cause = f"column '{column}' is not numbers, so it is no channel and is left out."
            sheet.note(f"{cause} Set ignore={column}, or label-column or group-column.", doubt=True)
    if reading.legacy:
        found = channels.legacy_modalities(numeric)
    else:
        found = channels.modalities(numeric, sheet.units, name)
    signals = {}
    for modality, own in found.items():
        signals[modality] = np.empty((len(sheet), len(own)), "f4")
        for position, column in enumerate(own.values()):
            signals[modality][:, position] = sheet.numbers(column)
    if roles.label:
        _check_spelling(sheet, roles.label)
    named = {modality: list(own) for modality, own in found.items()}
    stated = {m: {channels.known_unit(c, sheet.units) for c in found[m].values()} for m in found}
    units = {m: min(own) for m, own in stated.items() if len(own) == 1 and not reading.legacy}
    return Stream(path, name, sheet.lines, signals, named, clock, roles, sheet.problems, units)


def in_one_unit(streams: list[Stream], wanted: dict[str, str]) -> dict[str, str]:
    """Convert each modality to the unit that is wanted, or else to the first that is stated."""
    units = {modality: unit for modality, unit in wanted.items() if unit}
    for stream in streams:
        for modality, own in ((m, own) for m, own in stream.units.items() if own):
            if (factor := channels.conversion(own, units.setdefault(modality, own))) != 1:
                stream.signals[modality] *= factor
                stream.note(f"'{modality}' is converted from {own} to {units[modality]}.")
    return units


def _check_spelling(sheet: Sheet, labels: Words) -> None:
    """A slip in a few rows makes no window of its own, so no later check would see it."""
    usual: dict[str, str] = {}
    for code in np.argsort(-labels.counts, kind="stable").tolist():
        label = labels.texts[code].replace("\n", "|")
        letters = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if (known := usual.setdefault("".join(letters.split()), label)) != label:
            cause = f"the label '{label}' is elsewhere '{known}'. Use one spelling."
            sheet.complain(int(np.argmax(labels.codes == code)), cause)


def join(streams: list[Stream]) -> list[Stream]:
    """Lay each sensor's file on the clock of the fastest that was recording with it.

    Files belong together if they hold different sensors, overlap in time, and have the same name
    but for the sensor's. Clocks that tell the date need no such name, unless several files fit.
    """
    if len({tuple(stream.signals) for stream in streams}) < 2:
        return streams
    takes = np.array([channels.take_of(s.name, s.signals) for s in streams])
    spans = np.array(
        [
            [s.clock.seconds.min(), s.clock.seconds.max()] if s.clock else [np.nan] * 2
            for s in streams
        ]
    )
    dated = np.array([bool(s.clock and s.clock.dated) for s in streams])
    own = [frozenset(stream.signals) for stream in streams]

    def speed(at: int) -> tuple[bool, float, list[str]]:
        clock = streams[at].clock
        return not own[at], float(f"{clock.step:.1g}") if clock else np.inf, sorted(own[at])

    taken: set[int] = set()
    leads: set[int] = set()
    for at in sorted(range(len(streams)), key=speed):
        if at in taken:
            continue
        leads.add(at)
        during = (spans[:, 0] < spans[at, 1]) & (spans[:, 1] > spans[at, 0])
        near = np.flatnonzero((takes == takes[at]) | (during & dated & dated[at])).tolist()
        near = [other for other in near if other not in leads and not own[other] & own[at]]
        named = {own[other] for other in near if takes[other] == takes[at]}
        for other in near:
            if takes[other] != takes[at]:
                spoken_for = any(own[i] == own[at] for i in np.flatnonzero(takes == takes[other]))
                if own[other] in named or spoken_for:
                    continue
            if during[other]:
                _lay(streams[other], streams[at])
                taken.add(other)
            else:
                cause = (
                    f"it cannot be joined with {streams[at].name}: they share no time on a clock."
                )
                streams[other].note(f"{cause} See 'time-column'.", doubt=True)
    return [streams[at] for at in sorted(leads)]


def _lay(other: Stream, lead: Stream) -> None:
    assert other.clock and lead.clock
    if (other.clock.steps < 0).any():
        row = other.lines[(other.clock.steps < 0).argmax() + 1]
        raise UserError(
            f"{other.path}, row {row}: time steps back, so it cannot be joined with {lead.name}."
            " Sort it, or split it there."
        )
    times, wanted = _evenly(other.clock), _evenly(lead.clock)
    before = (np.searchsorted(times, wanted, "right") - 1).clip(0)
    after = (before + 1).clip(max=len(times) - 1)
    step = other.clock.step
    near = np.minimum(np.abs(wanted - times[before]), np.abs(times[after] - wanted)) <= step
    covered = near | (
        (times[after] - times[before] <= GAP * step) & (before < after) & (wanted >= times[0])
    )
    for modality, signal in other.signals.items():
        if lead.channels.setdefault(modality, other.channels[modality]) != other.channels[modality]:
            raise UserError(
                f"{other.path} has other columns of '{modality}' than the files beside it."
            )
        laid = lead.signals.setdefault(
            modality, np.full((len(wanted), signal.shape[1]), np.nan, "f4")
        )
        if np.mean(~np.isnan(laid[covered, 0])) > 0.5 if covered.any() else False:
            raise UserError(
                f"{other.path} and another file both have '{modality}' for the time of {lead.name}."
                " Name the files of one recording alike but for the sensor, or set 'ignore'."
            )
        for position, values in enumerate(signal.T):
            if (known := ~np.isnan(values)).any():
                laid[covered, position] = np.interp(wanted[covered], times[known], values[known])
        lead.joined.add(modality)
    reached = (
        covered if other.signals else wanted >= times[0]
    )  # a list of labels marks only changes
    for role in ("label", "group", "side"):
        if (marks := getattr(other.roles, role)) and getattr(lead.roles, role) is None:
            codes = np.where(reached | (role != "label"), marks.codes[before], len(marks.texts))
            laid_marks = Words([*marks.texts, ""], codes).map(str).take(np.arange(len(codes)))
            setattr(lead.roles, role, laid_marks)
        elif marks and role == "label" and covered.any():
            assert lead.roles.label
            theirs, ours = (np.array(w.texts)[w.codes] for w in (marks, lead.roles.label))
            if np.mean((theirs[before] != ours)[covered]) > 0.5:
                raise UserError(
                    f"{other.path} and {lead.name} give the same times different labels. Correct"
                    " one."
                )
    lead.problems += [
        problem for problem in other.problems if "-column' names" not in problem.cause
    ]


def _evenly(clock: Clock) -> Array:
    """With the rows that share a time spread out over the tick."""
    starts = np.r_[0, np.flatnonzero(clock.steps) + 1]
    sizes = np.diff(starts, append=len(clock.seconds))
    shares = (np.arange(len(clock.seconds)) - starts.repeat(sizes)) / sizes.repeat(sizes)
    ticks = np.diff(clock.seconds[starts], append=np.inf).clip(
        0, np.nan_to_num(clock.step, posinf=0)
    )
    return np.asarray(clock.seconds + shares * ticks.repeat(sizes))
