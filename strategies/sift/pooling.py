"""From totals to what a site is sent: class means, and how samples and sites vary about them."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fedsift.common.records import Array
from fedsift.schema.frame import floored
from fedsift.values import Factor, Pooled
from strategies.sift import factors
from strategies.sift.sums import Totals

BETWEEN_RANK = 96
OUTSIDERS = 2.0
"""What the whole federation's class mean is worth, in sites of one's own group."""


class Pool:
    """One modality's totals, over the federation and over each group."""

    def __init__(self) -> None:
        self.everyone: Totals | None = None
        self.groups: dict[int, Totals] = {}
        self._sizes: Counter[int] = Counter()

    def add(self, own: Totals, group: int) -> None:
        self.everyone = self.everyone + own if self.everyone else own
        self.groups[group] = self.groups[group] + own if group in self.groups else own
        self._sizes[group] += 1

    def remove(self, own: Totals, group: int) -> None:
        assert self.everyone
        self._sizes[group] -= 1
        self.everyone = self.everyone - own if self._sizes.total() else None
        self.groups[group] -= own
        if not self._sizes[group]:
            del self.groups[group]

    def for_site(
        self, own: Totals | None, group: int | None, share: float, room: float
    ) -> Pooled | None:
        """Without the site's `own` sums. It has those exactly, and can rehearse without them.

        It takes `share` bytes, or if the class means alone need more, at most `room`.
        """
        if self.everyone is None or (own and self._sizes.total() == 1):
            return None
        near = self.groups.get(group) if group is not None and len(self.groups) > 1 else None
        if own is None:
            return pooled(self.everyone, near, share, room)
        return pooled(self.everyone - own, near and near - own, share, room)

    def for_anyone(self) -> list[Pooled]:
        """From all sites' sums; then, if there are several groups, drawn towards each."""
        groups = [self.groups[at] for at in sorted(self.groups)] if len(self.groups) > 1 else []
        each = [pooled(self.everyone, group) for group in [None, *groups]] if self.everyone else []
        return [found for found in each if found]


class Seat(NamedTuple):
    """A site's place in one modality's pool."""

    pool: Pool
    own: Totals | None
    group: int | None


def portions(seats: Mapping[str, Seat], room: float) -> dict[str, Pooled]:
    """A site's room is shared evenly, and what one modality leaves goes to the next."""
    found = {}
    for done, (name, (pool, own, group)) in enumerate(sorted(seats.items())):
        wrapping = len(name.encode()) + 16
        share = room / (len(seats) - done)
        if sent := pool.for_site(own, group, share - wrapping, room - wrapping):
            found[name] = sent
            room -= len(sent.pack()) + wrapping
    return found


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
