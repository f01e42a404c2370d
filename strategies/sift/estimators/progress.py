"""The additive model as the totals come in. Both ends work it out, from the same totals."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np

from fedsift.common.records import Array
from fedsift.maths.labelling import SMOOTHING
from fedsift.models.inputs import Inputs
from fedsift.models.model import Additive
from strategies.maths.links import ClassLink, NumberLink
from strategies.sift import config
from strategies.sift.estimators.additive import Design, Fitted
from strategies.sift.estimators.descent import Descent, Evaluation

Total = Mapping[str, Array]
"""One modality's fields of one statistic."""


@dataclass
class Progress:
    modality: str
    design: Design
    descent: Descent
    counts: Array
    """Of each class, and last of all rows."""
    offset: Array | float = 0.0
    """What makes the intercept right for all rows together, where no site has its own."""
    points: dict[str, Array] = field(default_factory=dict)
    """Where each gradient was taken, by the name of its statistic."""

    @classmethod
    def begun(cls, modality: str, design: Design, curvature: Total, noise: float) -> Self | None:
        """None if no site has added to the curvature. `noise` is its deviation there."""
        counts = curvature["counts"].clip(0)
        *entries, weight = curvature["moments"]
        if counts[-1] < 1 or weight <= 0:
            return None
        floor = noise * design.size**0.5 / weight + 1e-4
        if not isinstance(design.link, ClassLink):  # other sites' gradients may join these
            floor += config.UNSEEN_CURVATURE * max(1 - counts[-1] / design.rows, 0)
        moments = design.moments(np.array(entries) / weight, floor)
        start = np.zeros((design.size, design.link.outputs))
        start[0] = design.link.to_logits @ _log_prior(design, counts)
        if "start" in curvature:
            if curvature["fits"][0] < 0.5:  # the sites' own intercepts would explain all
                return None
            start = curvature["start"] / curvature["fits"][0]
        return cls(modality, design, Descent(start, moments, design.kinds), counts)

    def take(self, name: str, total: Total, noise: float = 0.0, link_noise: float = 0.0) -> None:
        """Step on from a summed gradient. The noises are those in it and in its curvature."""
        counts, descent = total.get("counts", np.zeros(1)).clip(0), self.descent
        if counts[-1] < 1:
            descent.converged = True
            return
        if not noise and counts[-1] != self.counts[-1]:
            descent.history.clear()  # they are of other rows
        self.counts = counts
        point = total["point"] / counts[-1] if "point" in total else descent.point
        self.points[name] = point
        curvature = (total["link"] + total["link"].T) / 2
        curvature += 2 * link_noise * np.eye(len(curvature))
        if "intercept" in total:
            gradient, *hessian = total["intercept"]
            step = np.linalg.lstsq(np.eye(len(gradient)) + hessian, gradient)[0]
            self.offset = -step.clip(-config.LONGEST_STEP, config.LONGEST_STEP)
        rows = counts[-1] if isinstance(self.design.link, NumberLink) else 0
        descent.take(Evaluation(point, total["loss"][0], total["gradient"], curvature, rows), noise)

    def model(self) -> Additive | None:
        """None until a gradient has been summed."""
        design, descent = self.design, self.descent
        if not descent.history:
            return None
        coefficients = (descent.point @ design.link.to_logits).astype("f4")
        intercept = (descent.point[0] + self.offset) @ design.link.to_logits
        bias = (intercept - _log_prior(design, self.counts)).astype("f4")
        chain = design.chain(self.modality, coefficients[1:], bias)
        return Additive(chain=chain, trust=1 - descent.noise_share)

    def fitted(self, model: Additive, others: Mapping[str, Total] | None) -> Fitted:
        """`others` are the totals without one site's parts, by statistic, if those are known."""
        without_site = partial(self._replayed, others) if others else None
        return Fitted(model, self._optimism, without_site)

    def _replayed(self, others: Mapping[str, Total]) -> Additive | None:
        """The others' gradients are known at every point, so one more step is near their model."""
        replay = self.begun(self.modality, self.design, others["curvature"], 0.0)
        if replay is None:
            return None
        for name, point in self.points.items():
            replay.descent.point = point
            replay.take(name, others[name])
        return replay.model()

    def _optimism(self, inputs: Inputs, rows: Array) -> Array:
        """To leave a row out moves its scores by about its leverage times its residual."""
        link, descent = self.design.link, self.descent
        matrix = self.design.matrix(self.design.cells(inputs, self.modality)[rows])
        targets = inputs.truth[rows]
        derivatives = link.derivatives(matrix @ descent.point, targets, np.ones(len(rows)))
        inverse = descent.inverse(descent.history[-1].curvature)
        centred = matrix - matrix.mean(axis=0)  # the site's own intercept takes up the rest
        return -inverse.for_each_row(centred, derivatives.residuals) @ link.to_logits


def _log_prior(design: Design, counts: Array) -> Array:
    if not isinstance(design.link, ClassLink):
        return np.zeros(1)
    return design.link.labels.logits((counts[:-1] + SMOOTHING) / (counts.max() + 2 * SMOOTHING))
