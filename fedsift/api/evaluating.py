"""`fedsift evaluate`: a model's scores on labelled samples, each with a 95 % interval."""

import math
from decimal import ROUND_FLOOR, Context
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from fedsift.common import files
from fedsift.common.records import Array
from fedsift.data import checks
from fedsift.data.samples import Samples
from fedsift.data.splits import units_of
from fedsift.errors import UserError
from fedsift.inference.deciding import Decider, Shares
from fedsift.inference.predictor import answer, read_labelled
from fedsift.maths import intervals, metrics
from fedsift.models.model import Model

Scores = dict[str, Any]
BINS = 10


def evaluate(folder: Path, data: Path, sensitivity: float, threshold: Shares) -> Scores:
    model = Model.open(folder)
    decider, classes = Decider(model, threshold), model.schema_.classes
    samples = _scored(read_labelled(data, model))
    found, targets = answer(model, samples, decider), samples.targets(classes)
    units = units_of(samples.groups or [""] * len(samples))
    probabilities = found.probabilities.astype("f8")
    decisions = decider.decide(probabilities)
    scores = _scores(targets, probabilities, decisions, units, classes)
    for at, each in enumerate(scores["classes"].values()):
        each["threshold"] = _threshold(probabilities[:, at], targets[:, at], units, sensitivity)
    grouped = units.max() + 1 < len(units)
    return {
        "format": files.FORMAT,
        **scores,
        "wanted_sensitivity": sensitivity,
        "calibration": _calibration(targets, probabilities, model.schema_.multi_label),
        "groups": _by_group(targets, probabilities, units, decider, classes) if grouped else None,
        "unfamiliar": None if found.unfamiliar is None else int(found.unfamiliar.sum()),
        "notes": checks.condensed(samples.problems),
    }


def _scored(samples: Samples) -> Samples:
    marked = len(samples.test_rows) > 0
    rows = np.flatnonzero(samples.labelled & samples.test if marked else samples.labelled)
    if not len(rows):
        raise UserError(f"{samples.source} has no labelled samples to score. Add their labels.")
    samples = samples.take(rows, keep_empty=True).noting(
        f"only the {len(rows)} labelled samples that `split` holds out are scored."
        if marked
        else "all labelled samples are scored. Any that the model was trained on flatter it."
    )
    if samples.spans is not None and not samples.groups:
        cause = "neighbouring windows are alike, so without a `group` the intervals are too narrow."
        return samples.noting(cause)
    return samples


def _scores(
    targets: Array, probabilities: Array, decisions: Array, units: Array, classes: list[str]
) -> Scores:
    hits, each = metrics.hits(targets, decisions), {}
    for name, true, scores, given in zip(
        classes, targets.T, probabilities.T, decisions.T, strict=True
    ):
        both = 0 < true.sum() < len(true)
        area, interval = intervals.auc(scores, true, units) if both else (None, None)
        each[name] = {"samples": int(true.sum()), **_rates(true, given, units)}
        each[name] |= {"auc": area, "auc_interval": interval}
    return {
        "samples": len(hits),
        "accuracy": float(hits.mean()),
        "interval": intervals.share(hits, units),
        "classes": each,
    }


def _rates(true: Array, given: Array, units: Array) -> Scores:
    found: Scores = {}
    for name, among in (("sensitivity", true), ("specificity", ~true), ("precision", given)):
        hits = (true == given)[among]
        found[name] = metrics.ratio(int(hits.sum()), len(hits))
        found[f"{name}_interval"] = intervals.share(hits, units[among]) if len(hits) else None
    return found


def _threshold(scores: Array, true: Array, units: Array, sensitivity: float) -> Scores | None:
    """The highest that reaches the sensitivity, cut to the fewest digits that change no answer."""
    if not true.any():
        return None
    needed = max(math.ceil(sensitivity * true.sum() - 1e-9), 1)
    exact = float(np.sort(scores[true])[-needed])
    below = scores[scores < exact].max(initial=-1)
    cut = (float(Context(n, ROUND_FLOOR).create_decimal(exact)) for n in range(2, 18))
    value = next((each for each in cut if each > below), exact)
    return {"value": value, **_rates(true, scores >= value, units)}


def _calibration(targets: Array, probabilities: Array, multi_label: bool) -> Scores:
    """How often the likeliest class is right, by its probability. With several labels, each's."""
    if multi_label:
        confidence = np.maximum(probabilities, 1 - probabilities).ravel()
        right = (targets == (probabilities > 0.5)).ravel()
    else:
        confidence = probabilities.max(axis=1)
        right = targets[np.arange(len(targets)), probabilities.argmax(axis=1)]
    which = np.minimum(confidence * BINS, BINS - 1).astype(int)
    bins = [
        {
            "answers": int(among.sum()),
            "confidence": float(confidence[among].mean()),
            "accuracy": float(right[among].mean()),
        }
        for among in (which == each for each in np.unique(which))
    ]
    gaps = sum(each["answers"] * abs(each["confidence"] - each["accuracy"]) for each in bins)
    brier = float(((probabilities - targets) ** 2).sum(axis=1).mean())
    return {"error": gaps / len(right), "brier": brier, "bins": bins}


def _by_group(
    targets: Array, probabilities: Array, units: Array, decider: Decider, classes: list[str]
) -> Scores:
    """Each group is answered by its mean probabilities. One with mixed labels has no right one."""
    members = sparse.csr_array((np.ones(len(units)), (units, np.arange(len(units)))))
    sizes = members.sum(axis=1)[:, None]
    counts = members @ targets.astype("f8")
    alike = ((counts == 0) | (counts == sizes)).all(axis=1)
    means, found = (members @ probabilities / sizes)[alike], {"mixed": int((~alike).sum())}
    if not alike.any():
        return found | {"samples": 0}
    own = np.arange(len(means))
    return found | _scores(counts[alike] > 0, means, decider.decide(means), own, classes)
