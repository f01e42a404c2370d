"""A site's learning: training encoders, fitting fusion, and counting right answers."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from client_app import shapley
from fedsift import metrics
from fedsift.models import link
from fedsift.models.discriminant import Discriminant
from fedsift.models.encoders import Encoder, Lesson, Parts
from fedsift.models.fusion import (
    ENCODER,
    OWN,
    USUAL_WEIGHTS,
    Evidence,
    Forest,
    Fusion,
    Linear,
    Weighted,
    own_share,
)
from fedsift.models.inputs import Inputs
from fedsift.models.model import Experts, expert_logits, gather
from fedsift.protocol import FinalScores, HeadStart, Plan
from fedsift.records import Array
from fedsift.seeds import generator


class Learner:
    def __init__(
        self, name: str, inputs: Inputs, plan: Plan, head_starts: dict[str, HeadStart]
    ) -> None:
        self._name, self._inputs, self._plan, self._head_starts = name, inputs, plan, head_starts
        samples, schema = inputs.samples, inputs.schema
        self._several = schema.multi_label
        self._targets = samples.targets(schema.classes)
        self._train, self._test = samples.train_rows, samples.test_rows
        self._held_out = _last_fifth(self._targets, self._train)
        self._kept = np.setdiff1d(self._train, self._held_out)
        self._offset = link.log_prior(self._targets[self._train], self._several)
        self._prior = self._offset * (plan.prior == "local")
        self._weighted = plan.fusion == "weighted"

    # ---- Encoders ----

    def train(self, encoder: Encoder, weights: Parts, round: int) -> Parts:
        rows = self._having(encoder, self._kept if self._weighted else self._train)
        if not len(rows):
            return {part: weights[part] for part in encoder.parts}
        centres = None
        if self._plan.replay and (shared := self._head_starts.get(encoder.name)):
            centres = np.where(shared.support[:, None] > 0, shared.means, np.nan)
        offset = self._offset * self._plan.prior_in_loss
        lesson = Lesson(rows, self._targets[rows], offset, self._rng(round, encoder.name), centres)
        return encoder.train(weights, self._inputs, lesson)

    def loss(self, evidence: Evidence, encoder: int) -> float:
        """One encoder's mean loss on the training rows."""
        present = evidence.present[:, encoder]
        adjusted = (
            evidence.logits[present, encoder, ENCODER] + self._offset * self._plan.prior_in_loss
        )
        total = link.loss(adjusted, self._targets[self._train[present]], self._several)
        return max(total, 0) / max(int(present.sum()), 1)

    def encoder_loss(self, encoder: Encoder, weights: Parts) -> float:
        evidence = gather([encoder], weights, self._inputs, self._train, None)
        return self.loss(evidence, 0)

    def evidence(self, used: Sequence[Encoder], weights: Parts) -> Evidence:
        """For the training rows."""
        experts = self._held_out_logits if self._weighted else None
        return gather(used, weights, self._inputs, self._train, experts)

    # ---- Fusion ----

    def fuse(self, evidence: Evidence, round: int) -> Fusion:
        targets = self._targets[self._train]
        if self._weighted:
            apart = [start.individuality for start in self._head_starts.values()] or [0.5]
            share = own_share(targets.sum(axis=0), float(np.mean(apart)))
            return self._weigh(evidence, USUAL_WEIGHTS, share)
        if self._plan.fusion == "forest":
            seed = int(self._rng(round, "forest").integers(2**32))
            return Forest.fit(evidence, targets, self._several, seed)
        plain = Linear.plain(evidence.present.shape[1], targets.shape[1], self._several)
        if self._plan.fusion == "sum":
            return plain
        return plain.fit(evidence, targets, self._offset, self._prior)

    def impact(self, fusion: Fusion, evidence: Evidence, round: int) -> Array:
        return shapley.impact(fusion.combine, fusion.inputs(evidence), self._rng(round, "shapley"))

    @cached_property
    def experts(self) -> dict[str, Experts]:
        return self._fit_experts(self._train)

    def _weigh(self, evidence: Evidence, usual: Array, share: float) -> Weighted:
        fusion = Weighted(
            multi_label=self._several,
            weights=np.tile(usual, (evidence.present.shape[1], 1)),
            prior=self._prior,
            seen=self._targets[self._train].sum(axis=0) > 0,
            own_share=share,
        )
        held_out = evidence.take(np.isin(self._train, self._held_out))
        return fusion.fit(held_out, self._targets[self._held_out], self._offset)

    def _fit_experts(self, rows: Array) -> dict[str, Experts]:
        inputs, experts = self._inputs, {}
        for name in sorted(inputs.samples.columns):
            having = rows[inputs.present(name)[rows]]
            labelled, shared = (self._targets[having], self._several), self._head_starts.get(name)
            own, start = Discriminant.fit(inputs.embeddings(name)[having], *labelled), None
            if shared:
                start = Discriminant.fit(inputs.features(name)[having], *labelled, shared)
            experts[name] = Experts(head_start=start, own=own)
        return experts

    @cached_property
    def _held_out_logits(self) -> Array:
        """The experts' logits for the training rows, from a fit that left the held-out ones out."""
        return expert_logits(self._fit_experts(self._kept), self._inputs, self._train)

    # ---- Scores: the only code that reads test labels ----

    def correct(self, used: Sequence[Encoder], weights: Parts, fusion: Fusion) -> int:
        return int(self._hits(self._test_probabilities(used, weights, fusion)).sum())

    def final_scores(self, used: Sequence[Encoder], weights: Parts, fusion: Fusion) -> FinalScores:
        targets, probabilities = (
            self._targets[self._test],
            self._test_probabilities(used, weights, fusion),
        )
        right = self._hits(probabilities)
        usual = metrics.hits(targets, metrics.majority(self._targets[self._train]))
        decisions = metrics.decide(probabilities, self._several)
        return FinalScores(
            correct=int(right.sum()),
            alone_correct=int(self._hits(self._alone()).sum()) if len(targets) else 0,
            majority_correct=int(usual.sum()),
            rare=int((~usual).sum()),
            rare_correct=int(right[~usual].sum()),
            confusion=metrics.confusion(targets, decisions, self._several),
            histograms=metrics.histograms(targets, probabilities),
        )

    def _test_probabilities(self, used: Sequence[Encoder], weights: Parts, fusion: Fusion) -> Array:
        if not len(self._test):
            return np.zeros(self._targets[:0].shape)
        experts = self._test_logits if self._weighted else None
        return fusion.combine(
            fusion.inputs(gather(used, weights, self._inputs, self._test, experts))
        )

    @cached_property
    def _test_logits(self) -> Array:
        return expert_logits(self.experts, self._inputs, self._test)

    def _hits(self, probabilities: Array) -> Array:
        return metrics.hits(self._targets[self._test], metrics.decide(probabilities, self._several))

    def _alone(self) -> Array:
        """Weighted fusion in which only the site's own model has a say."""

        def evidence(experts: Array, rows: Array) -> Evidence:
            present = [self._inputs.present(m)[rows] for m in sorted(self._inputs.samples.columns)]
            return Evidence(experts[:, :, [-1] * 3], np.stack(present, axis=1))

        fusion = self._weigh(evidence(self._held_out_logits, self._train), np.eye(3)[OWN], 1.0)
        found = fusion.combine(fusion.inputs(evidence(self._test_logits, self._test)))
        return found * fusion.seen

    def _having(self, encoder: Encoder, rows: Array) -> Array:
        present = np.any([self._inputs.present(m) for m in encoder.modalities], axis=0)
        return rows[present[rows]]

    def _rng(self, round: int, purpose: str) -> np.random.Generator:
        return generator(self._inputs.reading.seed, self._name, round, purpose)


def _last_fifth(targets: Array, rows: Array) -> Array:
    """Of each class. The last and not a random fifth, since neighbouring windows overlap."""
    labels = np.unique(targets[rows], axis=0, return_inverse=True)[1].ravel()
    members = [rows[labels == label] for label in range(labels.max() + 1)]
    return np.sort(np.concatenate([each[len(each) - len(each) // 5 :] for each in members]))
