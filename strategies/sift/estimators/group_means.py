"""Each group's class means, for heads to replay where sift has no sums."""

from collections import defaultdict

import numpy as np

from fedsift.common.records import Array
from fedsift.schema.frame import standardise
from fedsift.values import ClassMeans, Contribution, Moments
from strategies.pool import Pool
from strategies.sift import config


class MeansPool(Pool):
    def __init__(self, classes: int, scale: Moments) -> None:
        self._scale = scale
        self._sums: dict[int, Array] = defaultdict(lambda: np.zeros((classes, len(scale.mean))))
        self._trust: dict[int, Array] = defaultdict(lambda: np.zeros(classes))

    def add(self, contribution: Contribution, group: int) -> None:
        if signature := contribution.signature:
            counts = np.array(signature.counts)
            trust = counts / (counts + config.MEAN_HALF_TRUST)
            means = standardise(signature.vectors.astype("f8"), self._scale).clip(-1e3, 1e3)
            self._sums[group][signature.classes] += trust[:, None] * means
            self._trust[group][signature.classes] += trust

    def prior(
        self, contribution: Contribution, group: int, share: float, room: float
    ) -> ClassMeans | None:
        """A group that lacks a class takes the other groups' mean, moved by its usual offset."""
        if group not in self._trust:
            return None
        means, has = self._mean_of([group])
        elsewhere, others_have = self._mean_of([other for other in self._trust if other != group])
        both, lacking = has & others_have, ~has & others_have
        offset = (means - elsewhere)[both].mean(axis=0) if both.any() else 0
        means[lacking] = elsewhere[lacking] + offset
        prior = ClassMeans(means=means.astype("f2"), known=has | lacking)
        return prior if len(prior.pack()) <= room else None

    def _mean_of(self, groups: list[int]) -> tuple[Array, Array]:
        """The class means of these groups together, and which classes they have."""
        like = next(iter(self._sums.values()))
        sums = sum((self._sums[group] for group in groups), np.zeros_like(like))
        trust = sum((self._trust[group] for group in groups), np.zeros(len(like)))
        return sums / np.maximum(trust, 1e-9)[:, None], trust > 0
