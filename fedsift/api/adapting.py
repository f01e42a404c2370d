"""`fedsift adapt`: fitting a model to one site's data, with no network."""

from pathlib import Path

import numpy as np

from fedsift.common.words import percent
from fedsift.data import checks
from fedsift.data.checks import outliers
from fedsift.data.samples import Samples
from fedsift.errors import UserError
from fedsift.inference.predictor import read_labelled
from fedsift.maths import metrics
from fedsift.models.inputs import Inputs
from fedsift.models.model import Model
from fedsift.privacy.small_cells import without_lone_patients
from fedsift.report import figures
from fedsift.schema import frame
from fedsift.scores.measures import Answers, measures_of
from fedsift.storage.models import open_model, save_model
from fedsift.values import Schema
from strategies.method import method_of
from strategies.site.learner import Fit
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
    terms = model.origin.terms
    if prior:
        terms = terms.but(training=terms.training.but(prior=prior))

    samples = read_labelled(data, model)
    is_test = np.zeros(len(samples), bool) if samples.test is None else samples.test
    rest = outliers.without_wild(samples.take(np.flatnonzero(~is_test), keep_empty=True))
    if not len(rest):
        raise UserError(f"{data} has only test samples. Mark some as train, labelled or not.")
    schema, scale_notes = _schema_at_site(model.schema_, rest)
    training = without_lone_patients(rest.take(rest.train_rows, keep_empty=True), model.reading)
    inputs = Inputs(training, schema, model.reading, model.scales, model.embeddings)
    unlabelled = inputs.of(rest.take(rest.unlabelled_rows, keep_empty=True))

    learner, method_notes = method_of(terms).adapter(model, inputs, unlabelled)
    fitted = Fit(learner, model.origin.weights, model.origin.round).finished()
    fitted.origin.pooled, fitted.origin.effects = model.origin.pooled, model.origin.effects

    fitted_to = (
        f"Fitted to {len(training)} labelled and {len(unlabelled.samples)} unlabelled samples"
    )
    scores = []
    test = samples.take(np.flatnonzero(is_test & samples.labelled), keep_empty=True)
    if len(test):
        (title, before), (_, after) = _score(model, test), _score(fitted, test)
        scores.append(f"{title} on {len(test)} test samples: {before} before, {after} after.")
    save_model(fitted, out, [f"{fitted_to} by fedsift adapt.", *scores])

    data_notes = checks.condensed([*samples.problems, *outliers.wild_cells(samples)])
    notes = [f"Note: {note}" for note in [*data_notes, *scale_notes, *method_notes]]
    return [*notes, f"{fitted_to}: {out}", *scores]


def _schema_at_site(schema: Schema, samples: Samples) -> tuple[Schema, list[str]]:
    """The schema with the samples' own scales where they have other units, and a note on each."""
    partial = len(samples.classes) < len(schema.classes)
    local = {name: scale.but(partial=partial) for name, scale in channel_moments(samples).items()}
    notes = []
    for name in sorted(local.keys() & schema.moments.keys()):
        channels = schema.modalities[name].channels
        if cause := frame.oddness(local[name], schema.moments[name], name, channels):
            notes.append(f"{cause}.")
    return schema.but(moments=frame.at_site(schema.moments, local, ())), notes


def _score(model: Model, samples: Samples) -> tuple[str, str]:
    """The title of the model's main score, and its value."""
    inputs = model.inputs(samples)
    outputs = model.measured(inputs)
    if model.classes:
        hits = metrics.hits(inputs.targets, model.fusion.decide(outputs))
        return "Accuracy", percent(float(hits.mean()))
    measures = measures_of(model.schema_, model.reading)
    sums = measures.sums(Answers(inputs.truth, outputs, None, samples.units))
    value = figures.value_of(measures.figures(sums)[measures.main])
    return f"The {figures.TITLES[measures.main]}", value
