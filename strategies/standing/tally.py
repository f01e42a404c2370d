"""One modality's running totals and groups, which a visit changes at a cost that is its own."""

import hashlib
from collections.abc import Callable, Mapping

import numpy as np

from fedsift.protocol import Signature
from fedsift.schema import frame
from fedsift.values import Moments, Schema
from strategies.maths.grouping import Grouping, one_group
from strategies.sift.pooling import Pool, Seat
from strategies.sift.sums import Sums, Totals
from strategies.standing.archive import Contribution


class Tally:
    def __init__(
        self,
        schema: Schema,
        sent: Mapping[str, Contribution],
        group: Callable[[list[str], list[Signature], Moments], Grouping],
    ) -> None:
        """`sent` is in order of name."""
        self._schema, self._index = schema, {name: at for at, name in enumerate(schema.classes)}
        self.pool, self.stamp = Pool(), 0
        self.members: dict[str, int] = {}
        self.basis: object = None
        """What it was added up from at a review, unless it has changed since."""
        signatures = {
            site: found for site, each in sent.items() if (found := self._signature(each))
        }
        moments = [each.moments for each in sent.values() if each.signature and each.moments]
        self.signed, self.grouping = list(signatures), one_group(0, "No site sent a signature.")
        self._centres: dict[int, Moments] = {}
        if signatures:
            self._scale = frame.pool(moments)
            self.grouping = group(self.signed, list(signatures.values()), self._scale)
        labels = np.asarray(self.grouping.labels).tolist()
        for label in sorted(set(labels)):
            own = [each for each, at in zip(moments, labels, strict=True) if at == label]
            self._centres[label] = frame.pool(own)
        for site, label in zip(self.signed, labels, strict=True):
            self.add(site, sent[site], label)
        for site in (site for site in sent if site not in signatures):
            self.add(site, sent[site])

    def add(self, site: str, sent: Contribution, group: int | None = None) -> None:
        own, self.basis = self._totals(sent), None
        self.members[site] = group = self._nearest(sent, own) if group is None else group
        if own:
            self.pool.add(own, group)
            self.stamp ^= _hash(site, sent.edition, group)

    def remove(self, site: str, sent: Contribution) -> None:
        group = self.members.pop(site)
        if own := self._totals(sent):
            self.pool.remove(own, group)
            self.stamp ^= _hash(site, sent.edition, group)

    def seat(self, site: str, sent: Contribution) -> Seat:
        return Seat(self.pool, self._totals(sent), self.members[site] if sent.moments else None)

    def groups(self) -> list[list[str]]:
        found: dict[int, list[str]] = {}
        for site in sorted(self.members):
            found.setdefault(self.members[site], []).append(site)
        return list(found.values())

    def _signature(self, sent: Contribution) -> Signature | None:
        return sent.signature and sent.signature.but(classes=[self._index[c] for c in sent.classes])

    def _totals(self, sent: Contribution) -> Totals | None:
        if not (sent.moments and sent.scatter and (signature := self._signature(sent))):
            return None
        kind = len(self._schema.classes), self._schema.labelling
        return Totals.of(Sums.received(signature, sent.moments, sent.scatter, *kind))

    def _nearest(self, sent: Contribution, own: Totals | None) -> int:
        """By class means; for a site without labels, by its mean; else the largest group."""
        groups = self.pool.groups
        if len(groups) < 2 or not sent.moments or not self._centres:
            return max(groups, key=lambda at: groups[at].counts.sum(), default=0)
        unit, mean = frame.floored(self._scale.variance), sent.moments.mean
        if own is None or self.pool.everyone is None:
            return min(
                self._centres, key=lambda at: np.sum((self._centres[at].mean - mean) ** 2 / unit)
            )
        means, usual = own.class_means()[0], self.pool.everyone.class_means()[0]

        def distance(group: int) -> float:
            theirs, support = groups[group].class_means()
            gaps = np.where(support[:, None] > 0, theirs, usual) - means
            return float(own.trust @ (gaps**2 / unit).sum(axis=1))

        return min(groups, key=distance)


def _hash(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:16])
