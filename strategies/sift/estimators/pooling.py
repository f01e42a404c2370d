"""From sums to what a site is sent: class means, and how samples and sites vary about them."""

import math
from collections import Counter

import numpy as np

from fedsift.common.records import Array
from fedsift.models.wide_discriminant import WideSums
from fedsift.schema.frame import floored
from fedsift.values import Contribution, Factor, Moments, Pooled, Schema, WideSummary
from strategies.maths import factors
from strategies.pool import Pool
from strategies.sift import config
from strategies.sift.estimators import wide
from strategies.sift.estimators.sums import SummedSites, Sums


class SumsPool(Pool):
    """One modality's sums, added up over the federation and over each group."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._everyone: SummedSites | None = None
        self._groups: dict[int, SummedSites] = {}
        self._sites: Counter[int] = Counter()
        self._wide = wide.WidePool(len(schema.classes))

    @property
    def group_sizes(self) -> dict[int, float]:
        return {group: summed.counts.sum() for group, summed in self._groups.items()}

    def add(self, contribution: Contribution, group: int) -> None:
        if site := self._summed(contribution):
            self._everyone = self._everyone + site if self._everyone else site
            self._groups[group] = self._groups[group] + site if group in self._groups else site
            self._sites[group] += 1
            if contribution.wide:
                self._wide.add(contribution.wide)

    def remove(self, contribution: Contribution, group: int) -> None:
        site = self._summed(contribution)
        if site and self._everyone:
            self._sites[group] -= 1
            self._everyone = self._everyone - site if self._sites.total() else None
            self._groups[group] -= site
            if not self._sites[group]:
                del self._groups[group]
            if contribution.wide:
                self._wide.remove(contribution.wide)

    def nearest_group(self, contribution: Contribution, scale: Moments) -> int:
        site = self._summed(contribution)
        assert site and self._everyone
        variances = floored(scale.variance)
        means, _ = site.class_means()
        usual, _ = self._everyone.class_means()

        def distance(group: int) -> float:
            group_means, support = self._groups[group].class_means()
            gaps = np.where(support[:, None] > 0, group_means, usual) - means
            return float(site.trust @ (gaps**2 / variances).sum(axis=1))

        return min(self._groups, key=distance)

    def prior(
        self, contribution: Contribution, group: int, share: float, room: float
    ) -> Pooled | None:
        """The sums without the site's own. It has those exactly, and can rehearse without them."""
        site, everyone = self._summed(contribution), self._everyone
        if everyone is None or (site and self._sites.total() == 1):
            return None
        peers = self._groups.get(group) if contribution.moments and len(self._groups) > 1 else None
        others = everyone
        if site:
            others = everyone - site
            peers = peers - site if peers else None
        prior = pooled(others, peers, share, room, everyone if self._sites.total() > 2 else None)
        if prior and (sums := self._wide.without(contribution.wide)):
            prior.wide = _within(sums, share - len(prior.pack()))
        return prior

    def for_anyone(self) -> list[Pooled]:
        """The prior from all sites' sums; then, if there are several groups, drawn towards each."""
        assert self._everyone
        groups: list[SummedSites | None] = [None]
        if len(self._groups) > 1:
            groups += [self._groups[group] for group in sorted(self._groups)]
        priors = [prior for group in groups if (prior := pooled(self._everyone, group))]
        if everyone := self._wide.without(None):
            priors[0].wide = wide.summary(everyone, config.WIDE_CANDIDATES)
        return priors

    def _summed(self, contribution: Contribution) -> SummedSites | None:
        sums = Sums.received(contribution, self._schema)
        return SummedSites.of(sums) if sums else None


def pooled(
    everyone: SummedSites,
    group: SummedSites | None = None,
    share: float = math.inf,
    room: float = math.inf,
    with_site: SummedSites | None = None,
) -> Pooled | None:
    """The prior, with as many directions as fit into `share` bytes.

    None if it passes `room` even with none. A group draws the means towards its own. If no
    class is at two of these sites, the sums `with_site` that gets the prior show how sites differ.
    """
    within = everyone.scatter / max(everyone.degrees_of_freedom, 1)
    means, support = everyone.class_means()
    if group:
        group_means, peers = group.class_means()
        pull = peers / (peers + config.FEDERATION_AS_SITES)
        means = means + pull[:, None] * (group_means - means)

    width = len(within)
    prior = Pooled(
        counts=everyone.counts.astype("f4"),
        means=means.astype("f4"),
        support=support.astype("f4"),
        within=Factor.blank(width, 0),
        degrees_of_freedom=everyone.degrees_of_freedom,
        between=Factor.blank(width, 0),
    )
    if len(prior.pack()) > room:
        return None
    varied = with_site if with_site and support.max() < 1.001 else everyone
    spare_means = (varied.class_means()[1] - 1).clip(0).sum()
    most = min(config.BETWEEN_RANK, math.ceil(spare_means * config.BETWEEN_RANK_PER_MEAN))
    rank = factors.rank_within(width, (share - len(prior.pack())) / 2, most)
    prior.between = factors.factor(_between(varied, within), rank)
    rank = factors.rank_within(width, share - len(prior.pack()), width)
    prior.within = factors.factor(within, rank)
    return prior


def _within(sums: WideSums, room: float) -> WideSummary | None:
    """The wide sums with as many directions as fit into `room` bytes, if their means do."""
    classes, width = np.flatnonzero(sums.counts).tolist(), len(sums.squares)
    rank = wide.rank_within(classes, width, room, config.WIDE_RANK_DOWN)
    return None if rank is None else wide.summary(sums, rank)


def _between(summed: SummedSites, within: Array) -> Array:
    """The covariance of sites' class means, less the share that sampling noise explains.

    That is the moment estimate of a random-effects model, with the noise taken out by scaling,
    since subtracting it would leave negative variances. If no class is at two sites, nothing is
    known, and sites are taken to differ as their samples do.
    """
    means, support = summed.class_means()
    spare = 1 - 1 / np.maximum(support, 1)  # what estimating each mean leaves of its sites
    degrees_of_freedom = spare @ summed.trust
    if degrees_of_freedom < 1e-6:
        return np.diag(within.diagonal())
    between = (summed.products - (means.T * summed.trust) @ means) / degrees_of_freedom
    variances = floored(within.diagonal() + between.diagonal())
    by_chance = spare @ summed.noise / degrees_of_freedom * np.sum(within.diagonal() / variances)
    observed = max(np.sum(between.diagonal() / variances), 1e-9)
    return between * max(1 - by_chance / observed, config.LEAST_BETWEEN)
