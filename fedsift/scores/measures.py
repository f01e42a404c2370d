"""What is measured of each kind of answer, beside a rival's answers for the same samples.

The rival is training alone, or another model. Sums are (measures, 3), as `ratios` has them.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import numpy as np

from fedsift.common.records import Array
from fedsift.maths import concordance, metrics
from fedsift.maths.labelling import Labelling
from fedsift.schema import events
from fedsift.scores import ratios
from fedsift.scores.ratios import Figure, Ratio, Scale
from fedsift.values import Reading, Schema

Figures = dict[str, Figure | None]


class Answers(NamedTuple):
    """Of some samples."""

    truth: Array
    """The targets, or `Samples.truth`."""
    outputs: Array
    """A model's. For survival, a second column has the events that it expects of each."""
    rival: Array | None
    patients: Array

    def take(self, rows: Array) -> "Answers":
        rival = None if self.rival is None else self.rival[rows]
        return Answers(self.truth[rows], self.outputs[rows], rival, self.patients[rows])


class Measures(ABC):
    main: ClassVar[str]
    """The measure that rivals are compared by. The rival's is `alone`, and the lead is `gain`."""
    scales: ClassVar[Mapping[str, Scale]]
    """The measures by name, in the order of the sums."""
    powers: ClassVar[Mapping[str, int]] = {}
    """Of the label's unit, where a measure has one."""

    @abstractmethod
    def main_ratio(self, truth: Array, outputs: Array) -> Ratio: ...

    @abstractmethod
    def other_ratios(self, truth: Array, outputs: Array) -> dict[str, Ratio]: ...

    @property
    def names(self) -> list[str]:
        return ["samples", "alone", "gain", *self.scales]

    def sums(self, answers: Answers) -> Array:
        sums = np.zeros((len(self.names), 3))
        truth, outputs, rival, patients = answers
        if not len(truth):
            return sums
        main = self.main_ratio(truth, outputs)
        parts = {self.main: main, **self.other_ratios(truth, outputs)}
        if rival is not None:
            parts["alone"] = self.main_ratio(truth, rival)
            parts["gain"] = main._replace(numerators=main.numerators - parts["alone"].numerators)
        for name, ratio in parts.items():
            sums[self.names.index(name)] = ratio.sums(patients)
        sums[0, 0] = len(truth)
        return sums

    def figures(self, sums: Array) -> Figures:
        scales = {"alone": self.scales[self.main], "gain": "plain", **self.scales}
        return {
            name: ratios.figure(row, scales[name])
            for name, row in zip(self.names[1:], sums[1:], strict=True)
        }


class OfClasses(Measures):
    main = "accuracy"
    scales: ClassVar = {"accuracy": "logit", "log_loss": "log"}

    def __init__(self, labels: Labelling) -> None:
        self._labels = labels

    def main_ratio(self, truth: Array, outputs: Array) -> Ratio:
        return _mean(metrics.hits(truth, self._labels.decide(outputs)))

    def other_ratios(self, truth: Array, outputs: Array) -> dict[str, Ratio]:
        return {"log_loss": _mean(metrics.log_losses(truth, outputs, self._labels))}


class OfRisk(Measures):
    main = "auc"
    scales: ClassVar = {
        "auc": "logit",
        "event_rate": "logit",
        "observed_over_expected": "log",
        "brier": "log",
    }

    def __init__(self, event: int) -> None:
        self.event = event

    def main_ratio(self, truth: Array, outputs: Array) -> Ratio:
        return _in_order(outputs[:, self.event], np.zeros(len(truth)), truth[:, self.event])

    def other_ratios(self, truth: Array, outputs: Array) -> dict[str, Ratio]:
        happened, risks = truth[:, self.event].astype("f8"), outputs[:, self.event].astype("f8")
        return {
            "event_rate": _mean(happened),
            "observed_over_expected": Ratio(happened, risks),
            "brier": _mean((risks - happened) ** 2),
        }


class OfNumber(Measures):
    main = "rmse"
    scales: ClassVar = {"rmse": "log", "mae": "log", "bias": "plain", "coverage": "logit"}
    powers: ClassVar = {"alone": 2, "gain": 2, "rmse": 2, "mae": 1, "bias": 1}

    def main_ratio(self, truth: Array, outputs: Array) -> Ratio:
        return _mean((outputs[:, 0] - truth[:, 0]) ** 2)

    def other_ratios(self, truth: Array, outputs: Array) -> dict[str, Ratio]:
        (predictions, lows, highs), numbers = outputs.T, truth[:, 0]
        return {
            "mae": _mean(np.abs(predictions - numbers)),
            "bias": _mean(predictions - numbers),
            "coverage": _mean((lows <= numbers) & (numbers <= highs)),
        }

    def figures(self, sums: Array) -> Figures:
        """Squared errors were summed. The gain is the rival's root less the own."""
        figures = super().figures(sums)
        figures |= {"rmse": _root(figures["rmse"]), "alone": _root(figures["alone"])}
        alone, difference, own = (
            sums[self.names.index(name)] for name in ("alone", "gain", "rmse")
        )
        if count := alone[1]:
            # Where some sites have no rival, the own error is that at the others.
            roots = np.sqrt(np.array([alone[0], alone[0] + difference[0]]).clip(1e-300) / count)
            own_variance = own[2] * count / own[1]
            covariance = (alone[2] + own_variance - difference[2]) / 2
            slopes = np.array([1, -1]) / (2 * count * roots.clip(1e-100))
            variance = slopes @ [[alone[2], covariance], [covariance, own_variance]] @ slopes
            gain = float(roots[0] - roots[1])
            figures["gain"] = ratios.with_interval(gain, float(max(variance, 0) ** 0.5), "plain")
        return figures


class OfSurvival(Measures):
    main = "concordance"
    scales: ClassVar = {
        "concordance": "logit",
        "event_rate": "logit",
        "observed_over_expected": "log",
    }

    def main_ratio(self, truth: Array, outputs: Array) -> Ratio:
        return _in_order(outputs[:, 0], truth[:, 0], truth[:, 1])

    def other_ratios(self, truth: Array, outputs: Array) -> dict[str, Ratio]:
        happened = truth[:, 1]
        return {
            "event_rate": _mean(happened),
            "observed_over_expected": Ratio(happened, outputs[:, 1]),
        }


class OfAnomalies(Measures):
    main = "auc"
    scales: ClassVar = {"auc": "logit", "false_alarms": "logit", "faults_found": "logit"}

    def main_ratio(self, truth: Array, outputs: Array) -> Ratio:
        return _in_order(outputs[:, 0], np.zeros(len(truth)), truth[:, 1])

    def other_ratios(self, truth: Array, outputs: Array) -> dict[str, Ratio]:
        faulty, alarms = truth[:, 1], outputs[:, 0] > 1
        return {
            "false_alarms": Ratio(alarms * (1 - faulty), 1 - faulty),
            "faults_found": Ratio(alarms * faulty, faulty),
        }


def measures_of(schema: Schema, reading: Reading) -> Measures:
    match reading.task:
        case "regression":
            return OfNumber()
        case "survival":
            return OfSurvival()
        case "anomaly":
            return OfAnomalies()
    if schema.has_two_classes:
        return OfRisk(events.position_of_event(schema.classes, reading.event))
    return OfClasses(schema.labelling)


def _mean(values: Array) -> Ratio:
    return Ratio(values.astype("f8"), np.ones(len(values)))


def _in_order(risks: Array, times: Array, happened: Array) -> Ratio:
    """Pairs within the site. With equal times they are those of an event and a non-event."""
    pairs, in_order = concordance.pairs(risks, times, happened)
    return Ratio(in_order, pairs.astype("f8"), of_pairs=True)


def _root(square: Figure | None) -> Figure | None:
    if square is None:
        return None
    low, high = square["low"], square["high"]
    return Figure(value=square["value"] ** 0.5, low=low and low**0.5, high=high and high**0.5)
