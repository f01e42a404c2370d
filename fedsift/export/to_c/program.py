"""The body of `fedsift_predict`: each modality in turn, and then the fusion."""

from functools import cached_property

import numpy as np

from fedsift.data.formats.names import missing_by_channel
from fedsift.export.to_c import fusion, layers
from fedsift.export.to_c.compact import CompactGaussian
from fedsift.export.to_c.layers import Vector
from fedsift.export.to_c.source import Source, call
from fedsift.models.experts import LARGEST_LOGIT, Branch, Chain
from fedsift.models.layers import Standardise
from fedsift.models.model import Model


def program_of(model: Model) -> Source:
    """`model` is a compact one, with a branch for each modality."""
    source = Source()
    count, width = len(model.branches), len(model.classes) or 1
    experts = 1 + max(len(branch.experts) for branch in model.branches)
    evidence = fusion.Evidence(count, experts, width)
    source.say("float score = 0;")
    source.call("fill", source.buffer("present", count), count, 0.0)
    source.call("fill", source.buffer("logits", evidence.size), evidence.size, 0.0)
    for index, branch in enumerate(model.branches):
        (name,) = branch.modalities
        modality = _Modality(source, model, name)
        with source.only_if(modality.loading()):
            source.say(f"present[{index}] = 1;")
            modality.standardise()
            modality.detect()
            _add_experts(source, modality, branch, evidence, index)
    source.say(f"float count = {' + '.join(f'present[{index}]' for index in range(count))};")
    fusion.fuse(source, model.fusion, evidence)
    source.say("return count == 0 || score > 1;")
    return source


def _add_experts(
    source: Source, modality: "_Modality", branch: Branch, evidence: fusion.Evidence, index: int
) -> None:
    encoders = [branch.encoder] if isinstance(branch.encoder, Chain) else []
    for expert, chains in enumerate([encoders, *branch.experts]):
        for chain in chains:
            logits = layers.apply(source, chain.layers, getattr(modality, chain.source))
            source.call(
                "add_scaled", logits.name, evidence.at(index, expert), logits.width, chain.weight
            )
    if encoders:
        source.call("clip", evidence.at(index, 0), evidence.width, LARGEST_LOGIT)


class _Modality:
    """`fedsift.models.inputs` as statements. Each array is made when it is first needed."""

    def __init__(self, source: Source, model: Model, name: str) -> None:
        self._source, self._model, self._name = source, model, name
        self._shape, self._embedding = model.shapes[name], model.embeddings[name]
        self._scale, self._detector = model.schema_.moments.get(name), model.detectors.get(name)
        self._steps = self._shape.length if self._shape.kind == "signal" else 1
        self._channels = len(self._shape.channels)
        self._values = source.buffer("values", self._steps * self._channels)

    def loading(self) -> str:
        """The condition that the sample has this modality."""
        codes = missing_by_channel(self._name, self._shape.channels, self._model.reading)
        given = f"inputs[{self._model.modalities.index(self._name)}]"
        sizes = self._steps, self._channels
        return call("load", given, self._values, *sizes, self._source.array(codes), len(codes))

    def standardise(self) -> None:
        """Bring the values to deviations, and score their range before wild ones go."""
        source, values, sizes = self._source, self._values, (self._steps, self._channels)
        if self._shape.kind == "signal":
            source.call("interpolate_gaps", values, *sizes)
        if self._scale:
            layers.standardise(source, values, values, self._steps, self._scale)
        if self._detector and self._detector.reach is not None:
            self._score(call("range_score", values, *sizes, source.array(self._detector.reach)))
        gap = 0.0 if self._shape.kind == "signal" else np.nan
        layers.bound(source, values, values, *sizes, self._scale, gap)

    def detect(self) -> None:
        detector = self._detector
        if not (detector and isinstance(detector.gaussian, CompactGaussian)):
            return
        assert detector.limits is not None
        classes = len(detector.limits)
        limits = self._source.array(detector.limits * detector.gaussian.known[:classes])
        layers.distances(self._source, detector.gaussian.form, self.embeddings, "work_a")
        self._score(call("distance_score", "work_a", limits, classes, detector.faults))

    def _score(self, expression: str) -> None:
        self._source.say(f"score = larger(score, {expression});")

    @cached_property
    def cells(self) -> Vector:
        return Vector(self._values, self._channels)

    @cached_property
    def columns(self) -> Vector:
        out = self._source.buffer("columns", self._channels)
        layers.bound(self._source, self._values, out, 1, self._channels, None, 0.0)
        return Vector(out, self._channels)

    @cached_property
    def embeddings(self) -> Vector:
        source, bank = self._source, self._embedding.bank
        if bank is None:
            embedded = self.columns
        else:
            embedded = Vector(source.buffer("embedded", bank.width), bank.width)
            longest = max(self._steps, *map(bank.shortest, bank.dilations))
            scratch = [source.buffer(name, longest) for name in ("scratch_a", "scratch_b")]
            sizes, kernels = (self._steps, self._channels), layers.bank(source, bank)
            source.call("narrow_features", self._values, embedded.name, *sizes, kernels, *scratch)
        return layers.apply(source, self._embedding.layers, embedded, last="embeddings")

    @cached_property
    def features(self) -> Vector:
        scale = self._model.scales.get(self._name)
        steps = [Standardise(scale=scale)] if scale else []
        return layers.apply(self._source, steps, self.embeddings, last="features")

    @cached_property
    def wide(self) -> Vector:
        source, bank = self._source, self._embedding.wide_bank
        if bank is None:
            return self.columns
        out, kernels = source.buffer("wide", bank.width), layers.bank(source, bank)
        padded = source.buffer("scratch_b", self._steps + 2 * bank.reach(max(bank.dilations)))
        scratch = (
            source.buffer("scratch_a", self._steps),
            padded,
            source.buffer("point", self._steps),
        )
        sizes = self._steps, self._channels
        source.call("wide_features", self._values, out, *sizes, kernels, *scratch)
        return Vector(out, bank.width)
