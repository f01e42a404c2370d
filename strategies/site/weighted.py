"""Weighted fusion's learner: discriminants beside the encoders, weighed on held-out samples."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fedsift.models.discriminant import Discriminant
from fedsift.models.encoders import Encoder, Parts
from fedsift.models.fusion import OWN, USUAL_WEIGHTS, Evidence, Fusion, Weighted, own_share
from fedsift.models.inputs import Inputs
from fedsift.models.model import Experts, Model, expert_logits, gather
from fedsift.records import Array
from strategies.site.learner import Learner


class WeightedLearner(Learner):
    @cached_property
    def held_out(self) -> Array:
        return last_fifth(self.targets)

    def rows(self, encoder: Encoder) -> Array:
        return np.flatnonzero(self.having(encoder) & ~self.held_out)

    def evidence(self, used: Sequence[Encoder], weights: Parts) -> Evidence:
        return gather(used, weights, self.inputs, self.every_row, self._held_out_logits)

    def fuse(self, evidence: Evidence, round: int) -> Fusion:
        apart = [start.individuality for start in self.head_starts.values()] or [0.5]
        share = own_share(self.targets.sum(axis=0), float(np.mean(apart)))
        return self._weigh(evidence, USUAL_WEIGHTS, share)

    def model(self, weights: Parts, fusion: Fusion, round: int) -> Model:
        return super().model(weights, fusion, round).but(experts=self._experts)

    def alone(self, test: Inputs) -> Array:
        """Probabilities from a fusion in which only the site's own discriminants count."""

        def evidence(experts: Array, inputs: Inputs) -> Evidence:
            present = [inputs.present(m) for m in sorted(inputs.samples.columns)]
            return Evidence(experts[:, :, [-1] * 3], np.stack(present, axis=1))

        fusion = self._weigh(evidence(self._held_out_logits, self.inputs), np.eye(3)[OWN], 1.0)
        logits = expert_logits(self._experts, test, np.arange(len(test.samples)))
        return fusion.combine(fusion.inputs(evidence(logits, test))) * fusion.seen

    def _weigh(self, evidence: Evidence, usual: Array, share: float) -> Weighted:
        fusion = Weighted(
            multi_label=not self.labels.exclusive,
            weights=np.tile(usual, (evidence.present.shape[1], 1)),
            prior=self.prior,
            seen=self.targets.sum(axis=0) > 0,
            own_share=share,
        )
        return fusion.fit(evidence.take(self.held_out), self.targets[self.held_out], self.log_prior)

    @cached_property
    def _experts(self) -> dict[str, Experts]:
        return self._fit_experts(np.ones(len(self.targets), bool))

    @cached_property
    def _held_out_logits(self) -> Array:
        """The experts' logits for every sample, from a fit that left the held-out ones out."""
        return expert_logits(self._fit_experts(~self.held_out), self.inputs, self.every_row)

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


def last_fifth(targets: Array) -> Array:
    """A mask. Of each class the last and not a random fifth, since neighbouring windows overlap."""
    held_out = np.zeros(len(targets), bool)
    kinds = np.unique(np.packbits(targets, axis=1), axis=0, return_inverse=True)[1].ravel()
    for kind in np.unique(kinds):
        rows = np.flatnonzero(kinds == kind)
        held_out[rows[len(rows) - len(rows) // 5 :]] = True
    return held_out
