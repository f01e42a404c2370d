"""PACFL (Vahidian et al., arXiv:2209.10526): group by the angles between sites' data subspaces."""

from fedsift.config.settings import Count, setting
from fedsift.values import Plan
from strategies.base import Strategy
from strategies.fmcl import Clustering
from strategies.loop.hooks import Cohort
from strategies.maths.distances import smallest_angle
from strategies.maths.grouping import Grouping


class PACFL(Strategy):
    class Options(Clustering):
        embedder: bool = setting(True, "Take the subspace of embeddings, not of raw data.")
        rank: Count = setting(3, "Singular vectors in a signature.")

    options: Options

    def plan(self) -> Plan:
        source, rank = "embedder" if self.options.embedder else "raw", self.options.rank
        return super().plan().but(signature="subspace", signature_of=source, subspace_rank=rank)

    def group(self, cohort: Cohort) -> Grouping:
        return self.options.cut(smallest_angle([each.vectors for each in cohort.signatures]))
