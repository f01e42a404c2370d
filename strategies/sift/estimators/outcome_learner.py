"""A site's model of a number or of a time to an event.

Each modality's score is the federation's additive model, and for a number the site's own models of
what that leaves. Weights, intervals and the baseline hazard then come from held-out scores.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from fedsift.common.records import Array
from fedsift.models import ridge
from fedsift.models.experts import Chain, Experts
from fedsift.models.inputs import Inputs
from fedsift.models.model import Fusion, Model, Origin
from fedsift.models.stack import Hazard, Interval
from fedsift.models.trees import TREES, Trees
from fedsift.values import Terms
from strategies.sift import config
from strategies.sift.estimators import site_fusion
from strategies.sift.estimators.additive import Fitted, from_other_sites
from strategies.site.learner import Fit, Learner


class Shared(NamedTuple):
    """What the federation gives a site."""

    fits: Mapping[str, Fitted]
    fusion: Interval | Hazard | None
    fusion_elsewhere: Interval | Hazard | None = None
    """That of the other sites alone."""


class _Branch(NamedTuple):
    chains: list[Chain]
    held_out: Array
    """Each sample's score from chains fitted without it. Zero if it lacks the modality."""


class OutcomeLearner(Learner):
    def __init__(
        self, site: str, inputs: Inputs, unlabelled: Inputs, terms: Terms, shared: Shared
    ) -> None:
        super().__init__(site, inputs, unlabelled, terms)
        self._shared, self._truth = shared, inputs.samples.truth
        self._modalities = sorted(inputs.samples.columns)
        self._start = shared.fusion or site_fusion.blank(terms.reading.task, self._truth)

    def experts(self) -> dict[str, Experts]:
        return {name: [branch.chains] for name, branch in self._branches.items()}

    def fuse(self, fit: Fit) -> Fusion:
        has_score = np.array([bool(branch.chains) for branch in self._branches.values()])
        start = self._start.but(weights=has_score / max(has_score.sum(), 1))
        if not len(self._truth):
            return start
        scores = np.stack([branch.held_out for branch in self._branches.values()], axis=1)
        present = np.stack([self.inputs.present(name) for name in self._modalities], axis=1)
        blocks, is_shared = np.stack([scores, present], axis=2), self._shared.fusion is not None
        patients, fewest = self.inputs.samples.units, self.inputs.reading.fewest("table")
        if isinstance(start, Hazard):
            return site_fusion.hazard(start, start.scores(blocks), self._truth, patients, fewest)
        return site_fusion.interval(start, blocks, self._numbers, is_shared)

    def left_out(self) -> Model | None:
        shared = Shared(from_other_sites(self._shared.fits), self._shared.fusion_elsewhere)
        if not (shared.fits and shared.fusion):
            return None
        nothing = self.inputs.of(self.inputs.samples.take([], keep_empty=True))
        return OutcomeLearner(self.site, nothing, nothing, self.terms, shared).fit({}).model()

    def with_sources(self, origin: Origin) -> Origin:
        additive = {name: fit.model for name, fit in self._shared.fits.items()}
        return origin.but(additive=additive, shared_fusion=self._shared.fusion)

    @cached_property
    def _numbers(self) -> Array:
        assert isinstance(self._start, Interval)
        return np.asarray((self._truth[:, 0] - self._start.mean) / self._start.deviation)

    @cached_property
    def _branches(self) -> dict[str, _Branch]:
        return {name: self._branch(name) for name in self._modalities}

    def _branch(self, modality: str) -> _Branch:
        inputs, fit = self.inputs, self._shared.fits.get(modality)
        rows = np.flatnonzero(inputs.present(modality))
        chains, held_out = [fit.model.chain] if fit else [], np.zeros(len(self._truth))
        if fit and len(rows):
            held_out[rows] = fit.model.chain.logits(inputs, rows)[:, 0]
        if inputs.headcount(modality) < config.FEWEST_FOR_OWN:
            return _Branch(chains, held_out)

        if isinstance(self._start, Interval):
            if fit and fit.optimism:
                held_out[rows] -= fit.optimism(inputs, rows)[:, 0]
            if fit:
                slope = site_fusion.slope(self._start, held_out[rows], self._numbers[rows])
                chains, held_out = [fit.model.chain.but(weight=slope)], slope * held_out
            for grow in (self._linear, self._trees):
                errors = (self._numbers - held_out)[rows]
                errors -= errors.mean()  # which is left to the fusion
                if own := grow(modality, rows, errors):
                    usual = np.full(1, 0.0 if chains else 1.0)
                    (weight,) = site_fusion.stacked(own.held_out[:, None], errors, usual).tolist()
                    held_out[rows] += weight * own.held_out
                    chains += [chain.but(weight=weight) for chain in own.chains if weight]
        elif not fit:
            fitted = ridge.cox(inputs.embeddings(modality)[rows], self._truth[rows])
            chains = [Chain(modality=modality, source="embeddings", layers=fitted)]
            held_out[rows] = chains[0].logits(inputs, rows)[:, 0]
        return _Branch(chains, held_out)

    # ---- The site's own models. Each is fitted to the errors that those before it leave ----

    def _linear(self, modality: str, rows: Array, errors: Array) -> _Branch:
        is_wide = self.inputs.schema.modalities[modality].wide_width > 0
        source: Literal["wide", "embeddings"] = "wide" if is_wide else "embeddings"
        fitted, held_out = ridge.ridge(getattr(self.inputs, source)(modality)[rows], errors)
        return _Branch([Chain(modality=modality, source=source, layers=fitted)], held_out)

    def _trees(self, modality: str, rows: Array, errors: Array) -> _Branch | None:
        if self.inputs.schema.modalities[modality].kind != "table":
            return None
        columns, patients = (
            self.inputs.columns(modality)[rows],
            self.inputs.patients(modality)[rows],
        )

        def grown(chosen: Array, count: int) -> Trees | None:
            leaf = self.inputs.fewest(modality)  # a smaller one would show its patients
            return Trees.extra(columns[chosen], errors[chosen, None], patients[chosen], count, leaf)

        held_out = np.zeros(len(rows))
        for fold in ridge.held_out(len(rows)):
            if not (trees := grown(~fold, config.HELD_OUT_TREES)):
                return None
            held_out[fold] = trees.apply(columns[fold])[:, 0]
        if not (trees := grown(np.ones(len(rows), bool), TREES)):
            return None
        return _Branch([Chain(modality=modality, source="columns", layers=[trees])], held_out)
