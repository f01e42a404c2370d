"""Files that are a sample each, and the roles that their folders and names give them."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath

import numpy as np

from fedsift.data.columns import Column, Media
from fedsift.data.formats.cells import Words
from fedsift.data.formats.dicom import patients
from fedsift.data.formats.names import normal
from fedsift.data.planning.expected import Expected
from fedsift.data.planning.file_names import shared_patients
from fedsift.data.planning.folders import means_unlabelled, plan_folders
from fedsift.data.planning.layouts import sample_kind
from fedsift.data.planning.roles import side_of
from fedsift.data.reading.roles import held_out
from fedsift.data.reading.signals import signal_column
from fedsift.data.samples import Labels, Problem, Samples
from fedsift.errors import UserError
from fedsift.values import Decision, Reading, ReadingPlan

BY_DICOM = Decision(role="group", name="the DICOM patient, or else the study", is_column=False)


def read_files(
    root: Path, files: list[Path], reading: Reading, expected: Expected | None
) -> Samples:
    """Read images, sounds or .npy signals. Those outside any class folder have no label."""
    base = root.parent if root.is_file() else root
    paths = [file.relative_to(base) for file in files]
    needs_roles = not expected or expected.needs_labels
    plan, problems = plan_folders(root, paths, reading, may_guess=needs_roles)
    roles, faults = roles_of(base, paths, plan, reading)
    problems += faults if needs_roles else []
    labels: list[Labels] = [(label,) if label else () for label in roles["label"]]
    sides = Words.of(roles["split"])
    scored = sides.take(np.flatnonzero(Words.of(roles["label"]).present))

    kind = sample_kind(files[0]) or "image"
    modality = (expected and expected.only(kind)) or kind
    if kind == "signal":

        def complain(row: int, error: UserError) -> None:
            problems.append(Problem(str(files[row]), str(error), rows=(row,)))

        column = signal_column(files, reading, None, complain)
    else:
        column = Column.of_items(kind, [Media.of(file, reading) for file in files])
    groups = patients([column], roles["group"] if any(roles["group"]) else None)
    decisions = [Decision(role=kind, name="each file", modality=modality, is_column=False)]
    if groups and not any(roles["group"]):
        decisions.append(BY_DICOM)
    elif not (groups or expected):
        problems += shared_patients(str(base), paths, labels, reading)
    return Samples(
        source=str(base),
        ids=[path.as_posix() for path in paths],
        labels=labels,
        columns={modality: column},
        test=held_out(sides, reading, scored) if {"test", "val"} & set(scored.texts) else None,
        groups=groups,
        problems=problems,
        plan=plan.but(sample="file", decisions=[*plan.decisions, *decisions]),
    )


def roles_of(
    root: Path, paths: Sequence[PurePath], plan: ReadingPlan, reading: Reading
) -> tuple[dict[str, list[str]], list[Problem]]:
    """Each file's label, group, split and sensor. They are empty where its path tells none."""
    levels, pattern = plan.folders.split("/"), _compiled(reading.file_names or "*")
    roles: dict[str, list[str]] = {"label": [], "group": [], "split": [], "sensor": []}
    problems = {}
    for path in paths:
        told = dict(zip(levels, map(normal, path.parts[:-1]), strict=False))
        if match := pattern.fullmatch(normal(path.stem)) or pattern.fullmatch(normal(path.name)):
            told |= match.groupdict()
            if "group" in pattern.groupindex:
                told["group"] = told["group"].casefold()
        else:
            cause = f"its name does not fit file-names={reading.file_names}. Rename or ignore it."
            problems[cause] = Problem(str(root / path), cause)
        split = told.get("split", "")
        if split and not (side_of(split) or means_unlabelled(split)):
            is_nested = path.parts.count(split) > 1
            remedy = "It may be a nested copy: remove it" if is_nested else f"Set ignore={split}"
            cause = f"its folder '{split}' is neither train, val nor test. {remedy}."
            problems[cause] = Problem(str(root), cause)
        label = told.get("label", "")
        roles["label"].append("" if means_unlabelled(label) else label)
        roles["group"].append(told.get("group", ""))
        roles["split"].append(side_of(split))
        roles["sensor"].append(re.sub(r"[\W_]+", "_", told.get("sensor", "")).casefold())
    return roles, [*problems.values()]


def _compiled(pattern: str) -> re.Pattern[str]:
    """Each field or star ends at the first place where the text after it fits, in linear time."""
    start, *pieces = re.split(r"(\{\w+\}|\*)", pattern)
    expression = _literal(start)
    for index in range(0, len(pieces), 2):
        field, after = pieces[index].strip("{}"), _literal(pieces[index + 1])
        taken = ".*?" if field == "*" else f"(?P<{field}>.+?)"
        if index + 2 == len(pieces):
            expression += taken + after
        elif pieces[index + 2 :] == ["*", ""]:  # a name may end before the last star's separator
            expression += f"(?>{taken}(?:{after}|$))"
        else:
            expression += f"(?>{taken}{after})"
    return re.compile(expression, re.IGNORECASE | re.DOTALL)


def _literal(text: str) -> str:
    return ".".join(map(re.escape, text.split("?")))
