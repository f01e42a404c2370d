"""The fusions of a number, a time to an event, and an anomaly. Each branch gives one score."""

from typing import Literal

import numpy as np
from scipy.special import ndtri

from fedsift.common.records import Array, Finite
from fedsift.models.fusion import BaseFusion, Evidence

COVERAGE = 0.9
"""The share of the labels that a regression's intervals are meant to hold."""
NORMAL_REACH = float(ndtri((1 + COVERAGE) / 2))


class Stack(BaseFusion):
    """A weighted sum of the branches' scores; or, for a sample that lacks some, their mean."""

    additive = False

    multi_label: bool = False
    weights: Finite
    """(branches,)"""
    bias: float = 0.0

    def blocks(self, evidence: Evidence) -> Array:
        """(samples, branches, 2): each branch's score, and 1 if the sample has it."""
        scores = evidence.logits.sum(axis=(2, 3)) * evidence.present
        return np.stack([scores, evidence.present], axis=2).astype("f8")

    def scores(self, blocks: Array) -> Array:
        scores, present = blocks[..., 0], blocks[..., 1]
        mean = scores.sum(axis=1) / np.maximum(present.sum(axis=1), 1)
        return np.where(present.all(axis=1), scores @ self.weights, mean) + self.bias

    def reads_encoder(self, branch: int) -> bool:
        return False


class Interval(Stack):
    """Gives (samples, 3): a prediction, and the two ends of its interval.

    Scores are in deviations from the mean label. An error is taken to grow with the score, as

        spread = max(1 + growth * score, least_spread)
    """

    kind: Literal["interval"] = "interval"
    mean: float
    deviation: float
    below: float
    above: float
    """How far the interval reaches from the score, at a spread of one."""
    growth: float = 0.0
    least_spread: float = 0.25
    widening: float = 1.0
    """For a sample that lacks a branch."""
    site_variance: float = 0.0
    slope_variance: float = 0.0
    """How sites' mean errors vary, and their errors' slopes on the score. Only a shared model's."""

    def spread(self, scores: Array) -> Array:
        return np.maximum(1 + self.growth * scores, self.least_spread)

    def combine(self, blocks: Array) -> Array:
        scores = self.scores(blocks)
        spread = self.spread(scores) * np.where(blocks[..., 1].all(axis=1), 1, self.widening)
        ends = scores[:, None] + np.outer(spread, [0, -self.below, self.above])
        return self.mean + self.deviation * ends


class Hazard(Stack):
    """Gives (samples, 1): the risk, which is the logarithm of a hazard ratio."""

    kind: Literal["hazard"] = "hazard"
    times: Finite
    hazards: Finite
    """The cumulative hazard of a risk of zero, at these times. It is straight between them."""

    @property
    def horizon(self) -> float:
        """The last time for which it knows the hazard."""
        return float(self.times[-1])

    def combine(self, blocks: Array) -> Array:
        return self.scores(blocks)[:, None]

    def cumulative(self, risks: Array, times: Array | float) -> Array:
        """The events to expect by these times. Survival is e to the minus that."""
        return np.asarray(np.exp(risks.clip(max=50)) * np.interp(times, self.times, self.hazards))


class Alarm(BaseFusion):
    """Gives (samples, 1): the highest score of any modality's detector. Above one is an anomaly."""

    additive = False

    kind: Literal["alarm"] = "alarm"
    multi_label: bool = False

    def blocks(self, evidence: Evidence) -> Array:
        return evidence.logits[:, :, 0] * evidence.present[..., None]

    def combine(self, blocks: Array) -> Array:
        return blocks.max(axis=1)

    def reads_encoder(self, branch: int) -> bool:
        return False
