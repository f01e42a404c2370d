"""FECFL, a re-implementation: group by the cosine distance between sites' mean features."""

import numpy as np

from fedsift.common.records import Array
from fedsift.common.seeds import generator
from fedsift.config.settings import setting
from fedsift.models.inputs import Inputs
from fedsift.values import Plan, Shape, Terms
from strategies.base import Strategy
from strategies.fmcl import Clustering
from strategies.hooks import Cohort
from strategies.maths.distances import cosine
from strategies.maths.grouping import Grouping
from strategies.method import Method
from strategies.site.summaries import THUMBNAIL

_RESNET_WIDTH = 512
_BATCH = 64


class MeanFeatures(Method):
    """Without `embedder`, an untrained network makes images' features. Signals' bank is one."""

    def vectors(self, inputs: Inputs, modality: str, rows: Array) -> Array:
        if not self._is_untrained(inputs.schema.modalities[modality]):
            return super().vectors(inputs, modality, rows)
        from fedsift.models.network import untrained_features

        batches = np.array_split(rows, len(rows) // _BATCH + 1)
        images = (inputs.raw(modality, batch, THUMBNAIL) for batch in batches)
        return untrained_features(images, generator(inputs.reading.seed, "untrained"))

    def vector_width(self, shape: Shape) -> int:
        return _RESNET_WIDTH if self._is_untrained(shape) else shape.size

    def _is_untrained(self, shape: Shape) -> bool:
        return shape.kind == "image" and not self.options.embedder


class FECFL(Strategy):
    class Options(Clustering):
        embedder: bool = setting(True, "Take features from the embedder, not an untrained network.")

    options: Options

    def plan(self) -> Plan:
        return super().plan().but(signature="mean")

    def method_for(self, terms: Terms) -> type[Method]:
        return MeanFeatures

    def group(self, cohort: Cohort) -> Grouping:
        means = np.array([signature.vectors[0] for signature in cohort.signatures], "f8")
        return self.options.cut(cosine(means))
