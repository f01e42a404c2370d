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
from fedsift.models.encoders import encoders
from fedsift.models.inputs import Inputs
from fedsift.models.model import Model
from fedsift.schema import frame
from strategies.sift.adapting import learner_for
from strategies.site.learner import Fit, Learner
from strategies.site.summaries import channel_moments
from strategies.site.weighted import WeightedLearner


def adapt(source: Path, data: Path, out: Path, prior: str | None) -> list[str]:
    """Save the fitted model in `out`. Returns what its user should know, line by line.

    Every sample is used, but for those that the data marks as test samples.
    """
    model = Model.open(source)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} is not empty. Choose another --out.")
    if prior not in (None, "local", "uniform"):
        raise UserError(f"--prior cannot be '{prior}'. Write local or uniform.")
    model = model.but(plan=model.plan.but(prior=prior or model.plan.prior))
    samples = read_labelled(data, model)
    test = np.zeros(len(samples), bool) if samples.test is None else samples.test
    rest = outliers.without_wild(samples.take(np.flatnonzero(~test), keep_empty=True))
    if not len(rest):
        raise UserError(f"{data} has only test samples. Mark some as train, labelled or not.")
    lines = [
        f"Note: {note}"
        for note in checks.condensed([*samples.problems, *outliers.wild_cells(samples)])
    ]

    own = channel_moments(rest, {m: np.flatnonzero(c.present) for m, c in rest.columns.items()})
    partial = len(rest.classes) < len(model.schema_.classes)
    own = {name: each.but(partial=partial) for name, each in own.items()}
    for name in sorted(set(own) & set(model.schema_.moments)):
        channels = model.schema_.modalities[name].channels
        if cause := frame.oddness(own[name], model.schema_.moments[name], name, channels):
            lines.append(f"Note: {cause}.")
    schema = model.schema_.but(moments=frame.at_site(model.schema_.moments, own, ()))
    inputs = Inputs(
        rest.take(rest.train_rows, keep_empty=True), schema, model.reading, model.scales
    )
    unlabelled = inputs.of(rest.take(rest.unlabelled_rows, keep_empty=True))
    labelled, others = len(inputs.samples), len(unlabelled.samples)

    if model.plan.signature == "sums":
        learner: Learner = learner_for(model, inputs, unlabelled)
        if others and not (model.advice.get("way") and schema.labelling.exclusive):
            lines.append(
                "Note: unlabelled samples did not help this federation; they move no mean."
            )
    elif not labelled:
        raise UserError(
            f"Only a model from sift's sums can adapt without labels. Label some of {data}."
        )
    else:
        kind = WeightedLearner if model.plan.fusion == "weighted" else Learner
        learner = kind("", inputs, unlabelled, model.plan, {})
        lines.append(
            "Note: this model has no sums, so only its fusion is fitted, on labelled samples."
        )
    used = encoders(model.plan, schema, rest.columns, model.round)
    fitted = Fit(learner, used, model.weights, model.round).finished()
    remarks = [f"Fitted to {labelled} labelled and {others} unlabelled samples"]
    if len(scored := samples.take(np.flatnonzero(test & samples.labelled), keep_empty=True)):
        before, after = (percent(_accuracy(each, scored)) for each in (model, fitted))
        remarks.append(f"Accuracy on {len(scored)} test samples: {before} before, {after} after.")
    origin, *scores = remarks
    fitted.but(pooled=model.pooled).save(out, [f"{origin} by fedsift adapt.", *scores])
    return [*lines, f"{origin}: {out}", *scores]


def _accuracy(model: Model, samples: Samples) -> float:
    inputs = model.inputs(samples)
    decisions = model.fusion.decide(model.answers(inputs, np.arange(len(samples))))
    return float(metrics.hits(samples.targets(model.schema_.classes), decisions).mean())
