"""A site's recordings: its files joined, and given the roles that their paths tell."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from fedsift.data.formats.cells import Words
from fedsift.data.formats.sheet import Sheet
from fedsift.data.planning.expected import Expected
from fedsift.data.planning.file_names import body_parts, shared_patients
from fedsift.data.planning.folders import are_splits, may_be_classes, plan_folders
from fedsift.data.planning.sampling import what_a_recording_is
from fedsift.data.reading.folders import roles_of
from fedsift.data.reading.joining import join
from fedsift.data.reading.streams import Stream, in_one_unit, read_stream
from fedsift.data.reading.windows import cut_up
from fedsift.data.samples import Problem, Samples
from fedsift.errors import UserError
from fedsift.values import Reading, ReadingPlan


def read_recordings(
    source: Path,
    files: list[Path],
    reading: Reading,
    expected: Expected | None,
    open_sheet: Callable[[Path], Sheet] | None = None,
) -> Samples:
    """Read files as samples. For a model, a file that cannot be read spoils no other."""
    base = source.parent if source.is_file() else source
    paths = [file.relative_to(base) for file in files]
    needs_labels = not expected or expected.needs_labels
    placements, problems = roles_of(base, paths, ReadingPlan(), reading)
    streams = []
    for file, path, placement in zip(files, paths, placements["sensor"], strict=True):
        try:
            is_take = len(path.parts) > 1 or bool(expected)  # which need have no header
            sheet = open_sheet(file) if open_sheet else Sheet(file, reading, header=not is_take)
            stream = read_stream(sheet, path, expected, placement)
            faults = [problem for problem in stream.problems if problem.fatal and expected]
        except (UserError, OSError) as error:
            if not expected or len(files) == 1:
                raise
            faults = [Problem("", str(error))]
        if faults:
            problems += [replace(problem, rows=()) for problem in faults]
        elif stream.signals or needs_labels or len(files) == 1:
            streams.append(stream)
    if not (needs_labels or "{sensor}" in reading.file_names):
        problems = [problem for problem in problems if problem.rows is not None]
    if not streams:
        return Samples(str(source), [], [], {}, problems=problems)

    units = in_one_unit(streams, expected)
    streams = join(streams) if any(stream.signals for stream in streams) else streams
    plan = ReadingPlan()
    if needs_labels:
        plan, faults = _add_roles_of_paths(base, streams, reading)
        problems += faults
    if not expected:
        problems += _simultaneous_files(str(source), streams, reading)
    lengths = [len(stream.lines) for stream in streams]
    plan = plan.but(sample=what_a_recording_is(lengths, plan, reading, expected))
    samples = cut_up(source, streams, reading, expected, units, plan)
    if not len(samples) and not any(problem.fatal for problem in samples.problems):
        raise UserError(
            f"{source}: no stretch with one label is {reading.window} rows long. Set a smaller"
            " 'window'; or, if each row or each file is a sample, sample=row or sample=file."
        )
    if len(streams) > 1 and not (expected or samples.groups):
        are_windows = plan.sample == "window"
        names = [Path(name.rpartition(":")[0] if are_windows else name) for name in samples.ids]
        problems += shared_patients(str(source), names, samples.labels, reading, are_windows)
    return replace(samples, problems=list(dict.fromkeys(samples.problems + problems)))


def _add_roles_of_paths(
    root: Path, streams: list[Stream], reading: Reading
) -> tuple[ReadingPlan, list[Problem]]:
    """Give streams the labels, groups and sides that their paths tell, and no column does."""
    paths = [stream.name for stream in streams]
    has_labels = any(stream.roles.label for stream in streams)
    has_words = any(problem.doubt for stream in streams for problem in stream.problems)
    may_guess = not (has_labels or has_words) and may_be_classes(paths)
    if not (reading.folders or may_guess) and all(len(path.parts) > 1 for path in paths):
        are_sides = are_splits({path.parts[0] for path in paths})
        reading = reading.but(folders="split" if are_sides else "")
    plan, problems = plan_folders(root, paths, reading, may_guess)
    roles, faults = roles_of(root, paths, plan, reading)
    for index, stream in enumerate(streams):
        label, group, side = (
            Words([roles[role][index]], np.zeros(len(stream.lines), "i4"))
            if roles[role][index]
            else None
            for role in ("label", "group", "split")
        )
        own = stream.roles
        own.label, own.group, own.side = own.label or label, own.group or group, own.side or side
    return plan, problems + faults


def _simultaneous_files(source: str, streams: list[Stream], reading: Reading) -> Iterator[Problem]:
    """Doubt files in one folder that have the same channels for the same time."""
    alike = defaultdict(list)
    for stream in streams:
        label = stream.roles.label[0] if stream.roles.label else ""
        alike[label, *stream.signals].append(stream.name)
    for names in alike.values():
        yield from body_parts(source, names, reading)
    dated = [
        (stream.clock.seconds, stream)
        for stream in streams
        if stream.clock and stream.clock.dated and not stream.roles.group
    ]
    dated.sort(key=lambda pair: pair[0][0])
    for (earlier_times, earlier), (later_times, later) in pairwise(dated):
        overlap = later_times[0] < earlier_times[len(earlier_times) // 2]
        same_folder = earlier.name.parent == later.name.parent
        if overlap and same_folder and earlier.signals.keys() & later.signals.keys():
            yield Problem.doubting(
                str(later.path),
                f"it has the same channels as {earlier.name} for the same time. If they are"
                " different sensors or people, set file-names with {sensor} or {group}.",
            )
