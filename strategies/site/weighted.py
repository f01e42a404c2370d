"""Weighted fusion: the site's own discriminant beside each encoder, weighed on held-out samples."""

from functools import cached_property

import numpy as np

from fedsift.common.records import Array
from fedsift.data.splits import last_fifth
from fedsift.models.discriminant import Discriminant
from fedsift.models.experts import Chain, Experts, expert_logits, has_any
from fedsift.models.fusion import Blend, Evidence, minimise
from fedsift.models.model import Fusion
from fedsift.models.training import Encoder
from strategies.site.learner import Fit, Learner

USUAL_WEIGHTS = np.array([1.0, 0.5, 1.0])
"""Until held-out samples disagree: of the encoder and of the discriminant among all classes, and of
the discriminant among the classes that the site has seen."""
L2_PENALTY = 4.0
"""On the logarithm of each weight over its usual value."""
SELF_SUFFICIENT = 8.0
"""At this many samples per class, a site trusts its own model as much as the federation's."""
LEAST_LOCAL_SHARE = 0.03


class WeightedLearner(Learner):
    def rows(self, encoder: Encoder) -> Array:
        return np.flatnonzero(has_any(encoder.modalities, self.inputs) & ~self._held_out)

    def experts(self) -> dict[str, Experts]:
        return self._experts

    def held_out_logits(self) -> Array:
        return self._held_out_logits

    def fuse(self, fit: Fit) -> Fusion:
        """With so few weights, held near their usual values, a few samples cannot do much harm."""
        counts = self.targets.sum(axis=0)
        share = local_share(counts)
        weights = np.tile(USUAL_WEIGHTS, (len(fit.branches), 1))
        if self._held_out.any():
            weights *= self._factors(fit.evidence.take(self._held_out), weights, share)
        shared = weights[:, :2]
        local = np.c_[np.zeros(len(weights)), weights[:, 2]]
        return Blend(
            multi_label=self.inputs.schema.multi_label,
            weights=shared,
            local_weights=share * (local - shared),
            prior=self.prior,
            seen=counts > 0,
        )

    def _factors(self, evidence: Evidence, usual: Array, share: float) -> Array:
        """By how much held-out samples move each of the usual weights."""
        labels = self.labels
        classes = self.targets.any(axis=0) if labels.exclusive else slice(None)
        targets, offset = self.targets[self._held_out][:, classes], self.log_prior[classes]
        shares = evidence.shares()[..., None] * np.array([1 - share, 1 - share, share])
        terms = (evidence.logits[:, :, [0, 1, 1]] * shares[..., None])[..., classes]
        terms = terms.reshape(len(terms), usual.size, -1).astype("f8")

        def objective(logs: Array) -> tuple[float, Array]:
            weights = usual.ravel() * np.exp(logs)
            logits = weights @ terms + offset
            errors = labels.probabilities(logits) - targets
            gradient = weights * np.einsum("nkc,nc->k", terms, errors)
            penalty = L2_PENALTY / 2 * float(logs @ logs)
            return labels.loss(logits, targets) + penalty, gradient + L2_PENALTY * logs

        return np.exp(minimise(objective, usual.size, bound=5.0)).reshape(usual.shape)

    @cached_property
    def _held_out(self) -> Array:
        return last_fifth(self.targets)

    @cached_property
    def _experts(self) -> dict[str, Experts]:
        return self._fit_experts(np.ones(len(self.targets), bool))

    @cached_property
    def _held_out_logits(self) -> Array:
        by_modality = self._fit_experts(~self._held_out).values()
        return np.stack(
            [expert_logits(experts, self.inputs, self.judged) for experts in by_modality], axis=1
        )

    def _fit_experts(self, chosen: Array) -> dict[str, Experts]:
        experts = {}
        for name in sorted(self.inputs.samples.columns):
            rows = chosen & self.inputs.present(name)
            embeddings = self.inputs.embeddings(name)[rows]
            head = Discriminant.fit(embeddings, self.targets[rows], self.labels)
            experts[name] = [[Chain(modality=name, source="embeddings", layers=[head])]]
        return experts


def local_share(counts: Array) -> float:
    """Among the seen classes, the weight of the site's own model against the shared experts'.

        n^3 / (n^3 + SELF_SUFFICIENT^3),  n = the harmonic mean of the class counts

    It rises steeply, since a model of a few samples is overconfident and none are held out.
    """
    seen = counts[counts > 0]
    typical = len(seen) / max(np.sum(1 / seen), 1e-9)
    return float(max(LEAST_LOCAL_SHARE, typical**3 / (typical**3 + SELF_SUFFICIENT**3)))
