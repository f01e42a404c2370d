"""FMCL (Ali and Brattain, arXiv:2604.27510): group once by class signatures, then FedAvg."""

from typing import Literal

from fedsift.common.records import Array
from fedsift.config import settings
from fedsift.config.settings import Auto, Count, Positive, setting
from fedsift.values import Plan
from strategies.base import Strategy
from strategies.hooks import Cohort
from strategies.maths.distances import overlap_aware
from strategies.maths.grouping import Grouping, agglomerate


class Clustering(settings.Options):
    """How a matrix of distances is cut into groups."""

    k: Count | Auto = setting("auto", "The number of groups per modality.")
    threshold: Positive | Auto = setting("auto", "If k is 'auto', the distance to cut at.")
    linkage: Literal["average", "single", "complete"] = setting(
        "average", "How the distance between two groups is measured."
    )

    def cut(self, distances: Array) -> Grouping:
        k = None if self.k == "auto" else self.k
        threshold = None if self.threshold == "auto" else self.threshold
        return agglomerate(distances, self.linkage, k, threshold)


class FMCL(Strategy):
    class Options(Clustering):
        overlap: bool = setting(True, "Push apart sites whose classes overlap little.")
        alpha: Positive = setting(1.0, "The power of the overlap in that push.")
        beta: Positive = setting(100.0, "The most that the push can multiply a distance by.")

    options: Options

    def plan(self) -> Plan:
        return super().plan().but(signature="classes")

    def group(self, cohort: Cohort) -> Grouping:
        push = (self.options.alpha, self.options.beta) if self.options.overlap else (0.0, 1.0)
        return self.options.cut(overlap_aware(cohort.signatures, *push))
