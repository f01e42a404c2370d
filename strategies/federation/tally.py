"""One modality's groups and pool in a standing federation. A visit changes them at its own cost."""

import hashlib
from bisect import bisect_left
from collections.abc import Collection, Mapping

import numpy as np

from fedsift.common.seeds import generator
from fedsift.schema import frame
from fedsift.storage.standing import Deposit
from fedsift.values import Contribution, Moments, Schema
from strategies.hooks import Cohort, Hooks
from strategies.maths.grouping import one_group
from strategies.method import Method
from strategies.pool import Seat, nearest_by_mean


class Tally:
    def __init__(
        self,
        strategy: Hooks,
        method: Method,
        schema: Schema,
        modality: str,
        deposits: Mapping[str, Deposit],
        doubted: Collection[str],
    ) -> None:
        """Group the sites, whose `deposits` are in order of name, and pool their contributions.

        Of a doubted site only the means count, as of one without labels.
        """
        self._classes = schema.classes
        self.members: dict[str, int] = {}
        self.stamp = 0
        """Changes whenever the pool does, and comes back when that is undone."""
        self.basis: object = None
        """What it was added up from at a review, unless it has changed since."""
        self._doubted = set(doubted)

        signatures, moments = {}, []
        for site, deposit in deposits.items():
            contribution = self._counted(site, deposit)
            if contribution.signature and contribution.moments:
                signatures[site] = contribution.signature
                moments.append(contribution.moments)
        self.signed = list(signatures)
        self._scale = frame.pool(moments) if moments else None
        self.grouping = one_group(0, "No site sent a signature.")
        if signatures:
            rng = generator(strategy.settings.seed, "group", modality)
            signed = list(signatures.values())
            cohort = Cohort(modality, self.signed, signed, self._scale, len(schema.classes), rng)
            self.grouping = strategy.group(cohort)

        labels = np.asarray(self.grouping.labels)
        self._centres: dict[int, Moments] = {
            group: frame.pool([moments[row] for row in np.flatnonzero(labels == group)])
            for group in np.unique(labels).tolist()
        }
        self.pool = method.pool(schema, self._scale)
        for site, group in zip(self.signed, labels.tolist(), strict=True):
            self.add(site, deposits[site], group)
        for site in deposits:
            if site not in signatures:
                self.add(site, deposits[site])

    def add(self, site: str, deposit: Deposit, group: int | None = None) -> None:
        contribution = self._counted(site, deposit)
        self.members[site] = self._nearest(contribution) if group is None else group
        self.pool.add(contribution, self.members[site])
        self._toggle(site, deposit)

    def remove(self, site: str, deposit: Deposit) -> None:
        self._toggle(site, deposit)
        self.pool.remove(self._counted(site, deposit), self.members.pop(site))

    def seat(self, site: str, deposit: Deposit) -> Seat:
        return Seat(self.pool, self._counted(site, deposit), self.members[site])

    def _toggle(self, site: str, deposit: Deposit) -> None:
        self.basis = None
        if deposit.classes and site not in self._doubted:
            entry = repr((site, deposit.edition, self.members[site])).encode()
            self.stamp ^= int.from_bytes(hashlib.sha256(entry).digest()[:16])

    def _counted(self, site: str, deposit: Deposit) -> Contribution:
        if site in self._doubted:
            return Contribution(moments=deposit.contribution.moments)
        return renumbered(deposit, self._classes)

    def _nearest(self, contribution: Contribution) -> int:
        """The group by class means; for a site without labels, by its mean; else the largest."""
        sizes = self.pool.group_sizes
        if len(sizes) < 2 or not contribution.moments or not self._scale:
            return max(sizes, key=sizes.__getitem__, default=0)
        if contribution.signature:
            return self.pool.nearest_group(contribution, self._scale)
        return nearest_by_mean(contribution.moments, self._centres, self._scale)


def renumbered(deposit: Deposit, classes: list[str]) -> Contribution:
    """The contribution, with its classes numbered as the federation's are now."""
    contribution = deposit.contribution
    if contribution.signature is None:
        return contribution
    numbers = [bisect_left(classes, name) for name in deposit.classes]
    wide = contribution.wide and contribution.wide.but(classes=numbers)
    return contribution.but(signature=contribution.signature.but(classes=numbers), wide=wide)
