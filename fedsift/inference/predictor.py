"""Using a model on new data."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np

from fedsift.common.records import Array
from fedsift.common.words import some
from fedsift.data import checks
from fedsift.data.columns import Column
from fedsift.data.reading.memory import read_memory
from fedsift.data.reading.sites import read_site
from fedsift.data.samples import Problem, Samples
from fedsift.errors import UserError
from fedsift.inference.deciding import Decider
from fedsift.inference.diagnosis import Diagnosis
from fedsift.inference.events import Place, places_of
from fedsift.models.model import Model
from fedsift.schema import agreement, tables
from fedsift.storage.models import open_model
from fedsift.values import Reading, Shape


@dataclass(frozen=True)
class Predictions:
    samples: list[str]
    labels: list[str]
    """The predicted class; with several labels per sample, the classes joined by '|'."""
    probabilities: Array
    """(samples, classes), in the order of `Predictor.classes`."""
    notes: list[str]
    """What in the data was not used."""
    unfamiliar: Array | None = None
    """Whether each sample is unlike what the model learned from. None if the model cannot tell."""
    unfamiliar_in: dict[str, Array] = field(default_factory=dict)
    """The same for each modality."""
    skipped: list[str] = field(default_factory=list)
    """Each file or sample that could not be read, and why."""
    estimates: dict[str, Array] = field(default_factory=dict)
    """A number with its interval, a risk, or an anomaly's score: as `predict` names the columns."""
    places: list[Place] = field(default_factory=list, repr=False)
    channels: list[str] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)
    """For each anomaly: the channel that is off, and 'fault' or 'drift'. Else empty."""


class Predictor:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._model = open_model(Path(path))
        self.classes = self._model.classes
        self.modalities = self._model.modalities
        self._diagnosis = Diagnosis(self._model)

    def predict(
        self,
        data: Any,
        *,
        threshold: Mapping[str, float] | None = None,
        prevalence: Mapping[str, float] | None = None,
        skip_unreadable: bool = False,
        at: float | Sequence[float] = (),
    ) -> Predictions:
        """Answer for every sample, in order. Any modality may be missing, but not all.

        `data` is a path to one site's data, labels optional; a data frame; or a dict from modality
        to arrays, texts, images, paths or files' bytes. With one modality it needs no dict.
        """
        model, reading = self._model, reading_of(self._model)
        decider = Decider(model, threshold, prevalence, np.ravel(at).tolist())
        if isinstance(data, str | os.PathLike):
            samples = read_site(Path(data), reading, model.expected())
            return answer(model, samples, decider, skip_unreadable)
        samples = read_memory(data, reading, model.expected())
        return answer(model, samples, decider, skip_unreadable, self._diagnosis)


def reading_of(model: Model) -> Reading:
    """How a model reads new data. Recordings are cut to the length of its signals."""
    lengths = {shape.length for shape in model.shapes.values() if shape.kind == "signal"}
    reading = model.reading
    if len(lengths) != 1 or any(shape.ragged for shape in model.shapes.values()):
        return reading
    window = max(lengths.pop(), 2)
    return reading.but(window=window, stride=max(reading.stride * window // reading.window, 1))


def answer(
    model: Model,
    samples: Samples,
    decider: Decider,
    skip: bool = False,
    diagnosis: Diagnosis | None = None,
) -> Predictions:
    """With a `diagnosis`, the samples follow those that it has seen."""
    skipped: list[Problem] = []
    if skip:
        samples = _without(samples, [*samples.problems, *checks.empty(samples)], skipped)
        if not len(samples) and skipped:
            checks.refuse(samples.problems)
            return _nothing(model, decider, skipped)
    samples = conformed(samples, model)
    inputs = model.inputs(samples)
    try:
        outputs = model.answers(inputs, np.arange(len(samples)))
        flags = {name: model.detectors[name].flags(inputs, name) for name in model.detectors}
    except (UserError, OSError):
        if not (broken := checks.undecodable(samples)):  # to say which file it was
            raise
        if not skip:
            checks.refuse(broken)
        rest = _without(samples, broken, skipped)
        predictions = answer(model, rest, decider) if len(rest) else _nothing(model, decider, [])
        return replace(predictions, skipped=[*map(str, skipped)])
    channels, causes = (diagnosis or Diagnosis(model)).of(inputs)
    return Predictions(
        samples=[*samples.ids],
        labels=decider.labels(outputs),
        estimates=decider.estimates(outputs),
        probabilities=decider.probabilities(outputs[:, : len(model.classes)]),
        places=places_of(samples),
        channels=channels,
        causes=causes,
        notes=[*map(str, samples.problems)],
        unfamiliar=np.any([*flags.values()], axis=0) if flags else None,
        unfamiliar_in=flags,
        skipped=[*map(str, skipped)],
    )


def _without(samples: Samples, problems: list[Problem], skipped: list[Problem]) -> Samples:
    """The samples that no fault of their own spoils. Those faults are added to `skipped`."""
    spoiled: set[int] = set()
    for problem in problems:
        if problem.fatal and problem.rows is not None:
            if not (problem.rows and spoiled.issuperset(problem.rows)):
                skipped.append(problem)
            spoiled.update(problem.rows)
    if spoiled:
        samples = samples.take(np.setdiff1d(np.arange(len(samples)), [*spoiled]), keep_empty=True)
    remaining = [problem for problem in samples.problems if problem.rows is None]
    return replace(samples, problems=remaining)


def _nothing(model: Model, decider: Decider, skipped: list[Problem]) -> Predictions:
    none = np.zeros((0, len(model.classes)), "f4")
    flags = {name: np.zeros(0, bool) for name in model.detectors}
    return Predictions(
        samples=[],
        labels=[],
        probabilities=none,
        estimates=decider.estimates(np.zeros((0, 3))),
        notes=[],
        unfamiliar=np.zeros(0, bool) if flags else None,
        unfamiliar_in=flags,
        skipped=[*map(str, skipped)],
    )


def read_labelled(data: Path, model: Model, may_add_classes: bool = False) -> Samples:
    """Read data to fit or to score on, for which every file and every class must be sound."""
    classes, multi_label = model.schema_.classes, model.schema_.multi_label
    reading = reading_of(model).but(multi_label=multi_label)
    samples = conformed(read_site(data, reading, model.expected(needs_labels=True)), model)
    unknown = set(samples.classes) - set(classes)
    if unknown and model.classes and not may_add_classes:
        label = min(unknown)
        near = get_close_matches(label, classes, 1)
        hint = f" Did you mean '{near[0]}'?" if near else ""
        raise UserError(
            f"{data} has the class '{label}', and the model has only {some(classes)}. Spell it as"
            f" one of those, or remove its samples.{hint}"
        )
    if samples.multi_label and not multi_label:
        raise UserError(f"{data} has several labels per sample, and the model has one.")
    checks.refuse(checks.undecodable(samples))
    return samples


def conformed(samples: Samples, model: Model) -> Samples:
    """The modalities that the model knows, after checking that they have its shapes."""
    columns = {}
    for name, column in samples.columns.items():
        if name not in model.modalities:
            samples = samples.noting(f"the model does not use '{name}'.")
        elif column.present.any():
            expected = model.schema_.modalities[name]
            if column.kind == expected.kind == "table" and expected.named:
                column, note = _in_order(column, expected)
                samples = samples.noting(note) if note else samples
            if cause := agreement.mismatch(column.shape(), expected.but(embedder="", width=0)):
                raise UserError(f"{samples.source}: '{name}' does not fit the model: {cause}.")
            columns[name] = column
    checks.refuse(samples.problems)
    if not columns:
        wanted = ", ".join(model.modalities)
        raise UserError(f"{samples.source} has no sample with any of: {wanted}. Add one.")
    samples = replace(samples, columns=columns)
    checks.refuse(checks.readable(samples))
    return samples


def _in_order(table: Column, shape: Shape) -> tuple[Column, str]:
    """The table with the model's columns, and what the caller should know about that."""
    names = shape.channels
    if not table.shape().named:
        fits = len(table.channels) == len(names)
        note = f"the table's columns have no names, and are taken to be {', '.join(names)}."
        return replace(table, channels=names if fits else table.channels), note
    given = tables.by_column(table.channels).keys()
    wanted = tables.by_column(names).keys()
    if not given & wanted:
        raise UserError(f"The table has none of the model's columns: {', '.join(wanted)}.")
    notes = []
    if lacking := ", ".join(sorted(wanted - given)):
        notes.append(
            f"the answers are made without these columns, which are empty or absent: {lacking}."
        )
    if unknown := ", ".join(sorted(given - wanted)):
        notes.append(f"the model does not use these columns: {unknown}.")
    return table.aligned(shape), " Also, ".join(notes)
