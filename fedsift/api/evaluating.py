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
from fedsift.errors import UserError
from fedsift.inference.deciding import Decider, Shares
from fedsift.inference.predictor import Predictions, answer, read_labelled
from fedsift.maths import intervals, metrics
from fedsift.models.model import Model
from fedsift.scores import risk
from fedsift.scores.measures import Answers, OfRisk, measures_of
from fedsift.storage.models import open_model

Scores = dict[str, Any]
BINS = 10


def evaluate(
    folder: Path, data: Path, sensitivity: float, threshold: Shares, against: Path | None = None
) -> Scores:
    """Score the model in `folder` on `data`, and find thresholds that reach `sensitivity`.

    Another model that it is set `against` is scored on the same samples.
    """
    model = open_model(folder)
    decider = Decider(model, threshold)
    samples = _samples_to_score(read_labelled(data, model))
    predictions = answer(model, samples, decider)
    scores: Scores = {"format": files.FORMAT, "samples": len(samples)}
    if model.classes:
        scores |= _class_scores(model, samples, predictions, decider, sensitivity)
    if against or model.reading.task or model.schema_.has_two_classes:
        rival = _rival_outputs(open_model(against), model, data, samples) if against else None
        scores["measures"] = _measures(model, samples, predictions, rival)
    return scores | {
        "unfamiliar": None if predictions.unfamiliar is None else int(predictions.unfamiliar.sum()),
        "notes": checks.condensed(samples.problems),
    }


def _rival_outputs(rival: Model, model: Model, data: Path, samples: Samples) -> Array:
    if (rival.reading.task, rival.classes) != (model.reading.task, model.classes):
        raise UserError("The two models have other tasks or classes, and cannot be compared.")
    same = _samples_to_score(read_labelled(data, rival))
    if (
        [*same.ids] != [*samples.ids]
        or not np.array_equal(same.truth, samples.truth)
        or same.labels != samples.labels
    ):
        raise UserError(
            f"The two models read other samples or labels from {data}, so cannot be paired."
        )
    return rival.measured(rival.inputs(same))


def _measures(
    model: Model, samples: Samples, predictions: Predictions, rival: Array | None
) -> Scores:
    """Those that fit the outcome. With a rival, also its main one and the gain over that."""
    inputs, measures = model.inputs(samples), measures_of(model.schema_, model.reading)
    outputs = predictions.probabilities if model.classes else model.measured(inputs)
    figures = measures.figures(measures.sums(Answers(inputs.truth, outputs, rival, samples.units)))
    figures["other_model"] = figures.pop("alone")
    if isinstance(measures, OfRisk):
        counts = metrics.histograms(inputs.targets, outputs)[measures.event]
        effect = intervals.design_effect(inputs.targets[:, 0].astype("f8"), samples.units)
        figures["calibration_slope"] = risk.calibration_slope(counts, effect)
    return {name: figure for name, figure in figures.items() if figure}


def _class_scores(
    model: Model, samples: Samples, predictions: Predictions, decider: Decider, sensitivity: float
) -> Scores:
    classes = model.classes
    targets = samples.targets(classes)
    units = samples.units
    probabilities = predictions.probabilities.astype("f8")
    decisions = decider.decide(probabilities)
    scores = _scores(targets, probabilities, decisions, units, classes)
    for index, name in enumerate(classes):
        scores["classes"][name]["threshold"] = _threshold(
            probabilities[:, index], targets[:, index], units, sensitivity
        )
    grouped = units.max() + 1 < len(units)
    return {
        **scores,
        "wanted_sensitivity": sensitivity,
        "calibration": _calibration(targets, probabilities, model.schema_.multi_label),
        "groups": _by_group(targets, probabilities, units, decider, classes) if grouped else None,
    }


def _samples_to_score(samples: Samples) -> Samples:
    """Pick the labelled test samples, or with no split all labelled ones, and note which it was."""
    if len(samples.test_rows):
        rows = np.flatnonzero(samples.labelled & samples.test)
        note = f"only the {len(rows)} labelled samples that `split` holds out are scored."
    else:
        rows = np.flatnonzero(samples.labelled)
        note = "all labelled samples are scored. Any that the model was trained on flatter it."
    if not len(rows):
        raise UserError(f"{samples.source} has no labelled samples to score. Add their labels.")
    samples = samples.take(rows, keep_empty=True).noting(note)
    if samples.spans is not None and not samples.groups:
        note = "neighbouring windows are alike, so without a `group` the intervals are too narrow."
        return samples.noting(note)
    return samples


def _scores(
    targets: Array, probabilities: Array, decisions: Array, units: Array, classes: list[str]
) -> Scores:
    """The accuracy, and each class's rates and AUC against the rest."""
    by_class = {}
    for index, name in enumerate(classes):
        positive = targets[:, index]
        area = interval = None
        if positive.any() and not positive.all():
            area, interval = intervals.auc(probabilities[:, index], positive, units)
        by_class[name] = {
            "samples": int(positive.sum()),
            **_rates(positive, decisions[:, index], units),
            "auc": area,
            "auc_interval": interval,
        }
    hits = metrics.hits(targets, decisions)
    return {
        "samples": len(hits),
        "accuracy": float(hits.mean()),
        "interval": intervals.share(hits, units),
        "classes": by_class,
    }


def _rates(positive: Array, predicted: Array, units: Array) -> Scores:
    """One class's sensitivity, specificity and precision, each with its interval."""
    subsets = {"sensitivity": positive, "specificity": ~positive, "precision": predicted}
    rates: Scores = {}
    for name, subset in subsets.items():
        hits = (positive == predicted)[subset]
        rates[name] = metrics.ratio(int(hits.sum()), len(hits))
        rates[f"{name}_interval"] = intervals.share(hits, units[subset]) if len(hits) else None
    return rates


def _threshold(scores: Array, positive: Array, units: Array, sensitivity: float) -> Scores | None:
    """The highest threshold that reaches the sensitivity, and the rates that it gives."""
    if not positive.any():
        return None
    needed = max(math.ceil(sensitivity * positive.sum() - 1e-9), 1)
    exact = float(np.sort(scores[positive])[-needed])
    next_lower = scores[scores < exact].max(initial=-1)
    value = _round_down(exact, above=next_lower)
    return {"value": value, **_rates(positive, scores >= value, units)}


def _round_down(value: float, above: float) -> float:
    """Round down to the fewest significant digits, two at least, that stay over `above`."""
    for digits in range(2, 18):
        rounded = float(Context(digits, ROUND_FLOOR).create_decimal(value))
        if rounded > above:
            return rounded
    return value


def _calibration(targets: Array, probabilities: Array, multi_label: bool) -> Scores:
    """The expected calibration error, the Brier score, and the accuracy in bins of confidence.

    An answer is a sample's likeliest class, or with several labels each label's yes or no.
    """
    if multi_label:
        confidence = np.maximum(probabilities, 1 - probabilities).ravel()
        correct = (targets == (probabilities > 0.5)).ravel()
    else:
        confidence = probabilities.max(axis=1)
        correct = targets[np.arange(len(targets)), probabilities.argmax(axis=1)]
    bin_indices = np.minimum(confidence * BINS, BINS - 1).astype(int)
    bins = []
    for index in np.unique(bin_indices):
        in_bin = bin_indices == index
        bins.append(
            {
                "answers": int(in_bin.sum()),
                "confidence": float(confidence[in_bin].mean()),
                "accuracy": float(correct[in_bin].mean()),
            }
        )
    total_gap = sum(bin["answers"] * abs(bin["confidence"] - bin["accuracy"]) for bin in bins)
    brier = float(((probabilities - targets) ** 2).sum(axis=1).mean())
    if targets.shape[1] == 2 and not multi_label:  # as usual, of one class
        brier /= 2
    return {"error": total_gap / len(correct), "brier": brier, "bins": bins}


def _by_group(
    targets: Array, probabilities: Array, units: Array, decider: Decider, classes: list[str]
) -> Scores:
    """Score whole groups by their mean probabilities. Those with mixed labels are only counted."""
    membership = sparse.csr_array((np.ones(len(units)), (units, np.arange(len(units)))))
    sizes = membership.sum(axis=1)[:, None]
    label_counts = membership @ targets.astype("f8")
    unanimous = ((label_counts == 0) | (label_counts == sizes)).all(axis=1)
    mixed = int((~unanimous).sum())
    if not unanimous.any():
        return {"mixed": mixed, "samples": 0}
    means = (membership @ probabilities / sizes)[unanimous]
    group_targets = label_counts[unanimous] > 0
    group_units = np.arange(len(means))  # groups are independent of each other
    scores = _scores(group_targets, means, decider.decide(means), group_units, classes)
    return {"mixed": mixed, **scores}
