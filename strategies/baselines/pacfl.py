"""PACFL (Vahidian et al., arXiv:2209.10526): group by the angles between sites' data subspaces."""

from fedsift.common.records import Array
from fedsift.config.settings import Count, setting
from fedsift.models.inputs import Inputs
from fedsift.values import Plan, Shape, Terms
from strategies.base import Strategy
from strategies.fmcl import Clustering
from strategies.hooks import Cohort
from strategies.maths.distances import smallest_angle
from strategies.maths.grouping import Grouping
from strategies.method import Method
from strategies.site.summaries import THUMBNAIL


class Subspaces(Method):
    """Without `embedder`, the subspace is that of signals' values, or of thumbnails' pixels."""

    @property
    def subspace_rank(self) -> int:
        return int(self.options.rank)

    def vectors(self, inputs: Inputs, modality: str, rows: Array) -> Array:
        if not self._is_raw(inputs.schema.modalities[modality]):
            return super().vectors(inputs, modality, rows)
        return inputs.raw(modality, rows, THUMBNAIL).reshape(len(rows), -1)

    def vector_width(self, shape: Shape) -> int:
        if not self._is_raw(shape):
            return shape.size
        return 3 * THUMBNAIL**2 if shape.kind == "image" else shape.length * len(shape.channels)

    def _is_raw(self, shape: Shape) -> bool:
        return shape.kind in ("signal", "image") and not self.options.embedder


class PACFL(Strategy):
    class Options(Clustering):
        embedder: bool = setting(True, "Take the subspace of embeddings, not of raw data.")
        rank: Count = setting(3, "The most singular vectors in a signature.")

    options: Options

    def plan(self) -> Plan:
        return super().plan().but(signature="subspace")

    def method_for(self, terms: Terms) -> type[Method]:
        return Subspaces

    def group(self, cohort: Cohort) -> Grouping:
        subspaces = [signature.vectors for signature in cohort.signatures]
        return self.options.cut(smallest_angle(subspaces))
