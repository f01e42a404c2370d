"""From totals to what a site is sent: class means, and how samples and sites vary about them."""

import math
from functools import reduce
from operator import add

import numpy as np

from fedsift.frame import floored
from fedsift.protocol import Factor, Pooled
from fedsift.records import Array
from strategies.loop.state import State
from strategies.sift import factors
from strategies.sift.sums import Sums, Totals

BETWEEN_RANK = 96
OUTSIDERS = 2.0
"""What the whole federation's class mean is worth, in sites of one's own group."""


class Pool:
    """One modality's totals, over the federation and over each group."""

    def __init__(self, state: State, modality: str) -> None:
        self._state, self._modality = state, modality
        self.sites = [
            site for site in sorted(state.members) if modality in state.members[site].scatters
        ]
        self.groups: dict[int, Totals] = {}
        for site in self.sites:
            group, own = state.parts[modality].members[site], self._totals(site)
            self.groups[group] = self.groups[group] + own if group in self.groups else own
        self.everyone = reduce(add, self.groups.values()) if self.groups else None

    def for_site(self, site: str, share: float, room: float) -> Pooled | None:
        """Without the site's own sums. It has those exactly, and can rehearse without them.

        It takes `share` bytes, or if the class means alone need more, at most `room`.
        """
        member = self._state.members[site]
        if self.everyone is None or self.sites == [site]:
            return None
        placed = len(self.groups) > 1 and self._modality in member.moments
        group = self.groups.get(self._state.parts[self._modality].members[site]) if placed else None
        if site not in self.sites:
            return pooled(self.everyone, group, share, room)
        own = self._totals(site)
        return pooled(self.everyone - own, group and group - own, share, room)

    def _totals(self, site: str) -> Totals:
        member, schema, name = self._state.members[site], self._state.schema_, self._modality
        sent = member.signatures[name], member.moments[name], member.scatters[name]
        return Totals.of(Sums.received(*sent, len(schema.classes), schema.labelling))


def pooled(
    everyone: Totals, group: Totals | None = None, share: float = math.inf, room: float = math.inf
) -> Pooled | None:
    """With as many directions as fit into `share` bytes. None if it passes `room` with none.

    A group draws the means towards its own, by peers / (peers + OUTSIDERS).
    """
    within = everyone.scatter / max(everyone.freedom, 1)
    means, support = everyone.class_means()
    between = _between(everyone, within)
    if group:
        nearer, peers = group.class_means()
        means = means + (peers / (peers + OUTSIDERS))[:, None] * (nearer - means)
    width = len(within)
    bare = Pooled(
        counts=everyone.counts.astype("f4"),
        means=means.astype("f4"),
        support=support.astype("f4"),
        within=Factor.blank(width, 0),
        freedom=everyone.freedom,
        between=Factor.blank(width, 0),
    )
    if len(bare.pack()) > room:
        return None
    spare = share - len(bare.pack())
    most = min(BETWEEN_RANK, math.ceil((support - 1).clip(0).sum() * 1.5))
    bare.between = factors.factor(between, factors.rank_within(width, spare / 2, most))
    spare = share - len(bare.pack())
    return bare.but(within=factors.factor(within, factors.rank_within(width, spare, width)))


def _between(totals: Totals, within: Array) -> Array:
    """The covariance of sites' class means, less the share that sampling noise explains.

    That is the moment estimate of a random-effects model, with the noise taken out by scaling,
    since subtracting it would leave negative variances. If no class is at two sites, nothing is
    known, and sites are taken to differ as their samples do.
    """
    means, support = totals.class_means()
    spare = 1 - 1 / np.maximum(support, 1)  # the freedom that estimating each mean leaves
    freedom = spare @ totals.trust
    if freedom < 1e-6:
        return np.diag(within.diagonal())
    between = (totals.products - (means.T * totals.trust) @ means) / freedom
    unit = floored(within.diagonal() + between.diagonal())
    chance = spare @ totals.noise / freedom * np.sum(within.diagonal() / unit)
    return between * max(1 - chance / max(np.sum(between.diagonal() / unit), 1e-9), 0.02)
