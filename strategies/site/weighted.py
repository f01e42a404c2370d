"""Weighted fusion's learner: discriminants beside the encoders, weighed on held-out samples."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fedsift.common.records import Array
from fedsift.data.splits import last_fifth
from fedsift.models.discriminant import Discriminant
from fedsift.models.encoders import Encoder, Parts
from fedsift.models.fusion import USUAL_WEIGHTS, Evidence, Weighted, own_share
from fedsift.models.model import Experts, Fusion, Model, expert_logits, gather
from strategies.site.learner import Learner


class WeightedLearner(Learner):
    @cached_property
    def held_out(self) -> Array:
        return last_fifth(self.targets)

    def rows(self, encoder: Encoder) -> Array:
        return np.flatnonzero(self.having(encoder) & ~self.held_out)

    def evidence(self, used: Sequence[Encoder], weights: Parts) -> Evidence:
        return gather(used, weights, self.inputs, self.judged, self._held_out_logits)

    def fuse(self, evidence: Evidence, round: int) -> Fusion:
        apart = [start.individuality for start in self.head_starts.values()] or [0.5]
        share = own_share(self.targets.sum(axis=0), float(np.mean(apart)))
        fusion = Weighted.of(
            self.labels,
            weights=np.tile(USUAL_WEIGHTS, (evidence.present.shape[1], 1)),
            prior=self.prior,
            seen=self.targets.sum(axis=0) > 0,
            own_share=share,
        )
        return fusion.fit(evidence.take(self.held_out), self.targets[self.held_out], self.log_prior)

    def model(self, weights: Parts, fusion: Fusion, round: int) -> Model:
        return super().model(weights, fusion, round).but(experts=self._experts)

    @cached_property
    def _experts(self) -> dict[str, Experts]:
        return self._fit_experts(np.ones(len(self.targets), bool))

    @cached_property
    def _held_out_logits(self) -> Array:
        """The experts' logits for every sample, from a fit that left the held-out ones out."""
        return expert_logits(self._fit_experts(~self.held_out), self.inputs, self.judged)

    def _fit_experts(self, chosen: Array) -> dict[str, Experts]:
        inputs, experts = self.inputs, {}
        for name in sorted(inputs.samples.columns):
            rows, shared = chosen & inputs.present(name), self.head_starts.get(name)
            labelled = (self.targets[rows], self.labels)
            own, start = Discriminant.fit(inputs.embeddings(name)[rows], *labelled), None
            if shared:
                start = Discriminant.fit(inputs.features(name)[rows], *labelled, shared)
            experts[name] = Experts(head_start=start, own=own)
        return experts
