"""FECFL, a re-implementation: group by the cosine distance between sites' mean features."""

import numpy as np

from fedsift.config.settings import setting
from fedsift.values import Plan
from strategies.base import Strategy
from strategies.fmcl import Clustering
from strategies.loop.hooks import Cohort
from strategies.maths.distances import cosine
from strategies.maths.grouping import Grouping


class FECFL(Strategy):
    class Options(Clustering):
        embedder: bool = setting(True, "Take features from the embedder, not an untrained network.")

    options: Options

    def plan(self) -> Plan:
        source = "embedder" if self.options.embedder else "untrained"
        return super().plan().but(signature="mean", signature_of=source)

    def group(self, cohort: Cohort) -> Grouping:
        means = np.array([each.vectors[0] for each in cohort.signatures], "f8")
        return self.options.cut(cosine(means))
