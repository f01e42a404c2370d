"""`fedsift adapt`: fitting a model to one site's data, with no network."""

from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedsift.common.records import Array
from fedsift.common.words import counted, percent
from fedsift.data import checks
from fedsift.data.checks import outliers
from fedsift.data.samples import Samples
from fedsift.errors import UserError
from fedsift.inference.comparing import hits
from fedsift.inference.deciding import Decider
from fedsift.inference.predictor import answer, read_labelled
from fedsift.models.inputs import Inputs
from fedsift.models.model import Model
from fedsift.privacy.small_cells import without_lone_patients
from fedsift.report import figures
from fedsift.schema import frame
from fedsift.schema.agreement import conflicts
from fedsift.scores.measures import Answers, measures_of
from fedsift.storage.models import open_model, save_model
from fedsift.values import Schema
from strategies.method import method_of
from strategies.site.summaries import channel_moments


def adapt(source: Path, data: Path, out: Path, prior: str | None) -> list[str]:
    """Save the fitted model in `out`. Returns what its user should know, line by line.

    Every sample is used, but for those that the data marks as test samples.
    """
    model = open_model(source)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} is not empty. Choose another --out.")
    if prior not in (None, "local", "uniform"):
        raise UserError(f"--prior cannot be '{prior}'. Write local or uniform.")
    if prior:
        terms = model.origin.terms
        model.origin.terms = terms.but(training=terms.training.but(prior=prior))

    samples = read_labelled(data, model, may_add_classes=True)
    fitted, fitted_to, notes = adapted(model, samples)
    scores = []
    test = samples.take(np.flatnonzero(_is_test(samples) & samples.labelled), keep_empty=True)
    if len(test):
        (title, before), (_, after) = _score(model, test), _score(fitted, test)
        scores.append(f"{title} on {len(test)} test samples: {before} before, {after} after.")
    save_model(fitted, out, [f"{fitted_to} by fedsift adapt.", *scores])
    return [*(f"Note: {note}" for note in notes), f"{fitted_to}: {out}", *scores]


class Adapted(NamedTuple):
    model: Model
    fitted_to: str
    notes: list[str]


def adapted(model: Model, samples: Samples, were_chosen: bool = False) -> Adapted:
    """The model fitted to all the samples that are not held out. They may have new classes.

    If the labelled ones `were_chosen` from among the others, their class shares mean little.
    """
    rest = outliers.without_wild(samples.take(np.flatnonzero(~_is_test(samples)), keep_empty=True))
    if not len(rest):
        raise UserError(f"{samples.source} has only test samples. Mark some as train.")
    method, class_notes = method_of(model.origin.terms), []
    training = without_lone_patients(rest.take(rest.train_rows, keep_empty=True), model.reading)
    if added := _new_classes(model, rest):
        model = method.with_classes(model, added)
        class_notes = [_about_class(label, model, training) for label in added]

    schema, scale_notes = _schema_at_site(model, rest)
    inputs = Inputs(training, schema, model.reading, model.scales, model.embeddings)
    unlabelled = inputs.of(rest.take(rest.unlabelled_rows, keep_empty=True))
    learner, method_notes = method.adapter(model, inputs, unlabelled)
    if were_chosen:
        learner.discount_class_shares()
    fitted = learner.fit(model.origin.weights, model.origin.round).finished()
    fitted.origin.hyperparameters = model.origin.hyperparameters
    fitted.origin.pooled, fitted.origin.effects = model.origin.pooled, model.origin.effects

    fitted_to = (
        f"Fitted to {len(training)} labelled and {len(unlabelled.samples)} unlabelled samples"
    )
    if samples.for_anomalies:
        fitted_to = f"Fitted to {len(training)} normal samples"
    data_notes = checks.condensed([*samples.problems, *outliers.wild_cells(samples)])
    return Adapted(fitted, fitted_to, [*data_notes, *class_notes, *scale_notes, *method_notes])


def _is_test(samples: Samples) -> Array:
    """Those that the data marks so, and all faults."""
    is_test = np.zeros(len(samples), bool) if samples.test is None else samples.test
    return is_test | (samples.truth[:, 1] > 0) if samples.for_anomalies else is_test


def _new_classes(model: Model, samples: Samples) -> list[str]:
    """Raises UserError for one that is only another spelling of a class that the model has."""
    if not model.classes:
        return []
    added = sorted(set(samples.classes) - set(model.classes))
    if causes := conflicts({}, {"the model": model.classes, samples.source: added}):
        raise UserError("\n".join(causes))
    return added


def _about_class(label: str, model: Model, training: Samples) -> str:
    count = sum(label in labels for labels in training.labels)
    if not count:
        return f"'{label}' is a new class, with too few samples to learn it from. Add some."
    near = get_close_matches(label, [name for name in model.classes if name != label], 1, 0.8)
    hint = f" If you meant '{near[0]}', correct it." if near else ""
    return f"'{label}' is a new class, learned from {counted(count, 'sample')}.{hint}"


def _schema_at_site(model: Model, samples: Samples) -> tuple[Schema, list[str]]:
    """The schema with the samples' own scales where they have other units, and a note on each."""
    schema = model.schema_
    partial = len(samples.classes) < len(schema.classes)
    local = {name: scale.but(partial=partial) for name, scale in channel_moments(samples).items()}
    notes = []
    for name in sorted(local.keys() & schema.moments.keys()):
        channels = schema.modalities[name].channels
        if cause := frame.oddness(local[name], schema.moments[name], name, channels):
            notes.append(f"{cause}.")
    magnifies = model.reading.task != "anomaly"
    return schema.but(moments=frame.at_site(schema.moments, local, (), magnifies)), notes


def _score(model: Model, samples: Samples) -> tuple[str, str]:
    """The title of the model's main score, and its value."""
    if model.classes:
        predictions = answer(model, samples, Decider(model))
        return "Accuracy", percent(float(hits(predictions, samples).mean()))
    inputs = model.inputs(samples)
    outputs = model.measured(inputs)
    if samples.for_anomalies:
        return "Right answers", percent(float(np.mean((outputs[:, 0] > 1) == inputs.truth[:, 1])))
    measures = measures_of(model.schema_, model.reading)
    sums = measures.sums(Answers(inputs.truth, outputs, None, samples.units))
    value = figures.value_of(measures.figures(sums)[measures.main])
    return f"The {figures.TITLES[measures.main]}", value
