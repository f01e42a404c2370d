"""Differential privacy: discrete Gaussian noise on each site's vector, and the site's account."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from fedsift.common import files
from fedsift.common.records import Array
from fedsift.config.policy import RefusalError
from fedsift.errors import UserError
from fedsift.privacy import accounting, noise
from fedsift.privacy.vectors import Format
from fedsift.protocol import Reply, SecureStep
from fedsift.storage.site import Vector
from fedsift.values import Total
from strategies.aggregation.base import Aggregator, Exchange, Participant, Query, Summand

SPENT = "its owner's epsilon is spent"


def sensitivity(format: Format) -> float:
    """The greatest length, in levels, by which one unit can move a vector.

    It has room for float32, and for rounding to move each number by one more level.
    """
    squared = 0.0
    for key, field in format.fields.items():
        if field.bound is None:
            raise UserError(f"Noise cannot cover '{key[1]}', since no bound is stated for it.")
        squared += (field.bound / np.min(field.step)) ** 2
    return float(1.001 * squared**0.5 + format.length**0.5)


class Gaussian(Aggregator):
    """Adds noise at each site, and leaves the sum to an inner aggregator."""

    def __init__(self, inner: Aggregator, epsilon: float, delta: float) -> None:
        self._inner = inner
        self.rho = accounting.rho_of(epsilon, delta)

    def sigma(self, query: Query) -> float:
        """The deviation, in levels, of the noise that a total must hold."""
        return accounting.sigma_of(self.rho * query.share, sensitivity(query.format))

    def send(
        self, site: Participant, query: Query, summand: Summand, inbox: Sequence[bytes]
    ) -> Array:
        def noised(modalities: Collection[str], sharers: int) -> Array:
            """The vector with its noise. That is drawn once, and kept for any retry."""
            name = f"noised-{query.name}"
            kept = site.store.find(Vector, name)
            if kept is None:
                if query.name in self.releases(site):
                    raise UserError(
                        "This site has lost noise that it sent, and must not draw it again."
                    )
                sigma = self.sigma(query) / sharers**0.5
                vector = summand(modalities, sharers)
                vector = vector + noise.discrete_gaussian(len(vector), sigma).view("u8")
                kept = Vector(packed=query.format.pack(vector))
                site.store.save(kept, name)
            self._charge(site, query)
            return query.format.unpack(kept.packed)

        return self._inner.send(site, query, noised, inbox)

    def answer(self, site: Participant, request: SecureStep) -> Reply:
        return self._inner.answer(site, request)

    def releases(self, site: Participant) -> dict[str, float]:
        return _account(site).get(site.store.run, {})

    def affords(self, site: Participant, rho: float) -> bool:
        if site.policy.epsilon == "none":
            return True
        limit = accounting.rho_of(site.policy.epsilon, site.policy.delta) * (1 + 1e-10)
        return _spent(_account(site)) + rho <= limit

    def check(self, min_sites: Mapping[str, int]) -> None:
        self._inner.check(min_sites)

    def total(self, exchange: Exchange, query: Query) -> tuple[Total, list[str]]:
        return self._inner.total(exchange, query)

    def noise(self, query: Query, total: Total) -> float:
        """Sites beyond the threshold have added more noise than is needed."""
        return float(self.sigma(query) * (total.sites / total.threshold) ** 0.5)

    def _charge(self, site: Participant, query: Query) -> None:
        """Put a release on record before it is sent. One that is on record costs nothing more."""
        if query.name in self.releases(site):
            return
        rho = self.rho * query.share
        if not self.affords(site, rho):
            raise RefusalError(SPENT, "Nothing more can leave under this `epsilon`.")
        account, policy = _account(site), site.policy
        account.setdefault(site.store.run, {})[query.name] = rho
        content = {
            "epsilon": round(accounting.epsilon_of(_spent(account), policy.delta), 6),
            "delta": policy.delta,
            "limit": None if policy.epsilon == "none" else policy.epsilon,
            "rho": account,
        }
        files.write_json(site.store.root / "privacy.json", content)


def _account(site: Participant) -> dict[str, dict[str, float]]:
    """The rho of each release, by run.

    A damaged file stops the site, since to start it afresh would be to spend twice.
    """
    path = site.store.root / "privacy.json"
    return files.read_json(path)["rho"] if path.exists() else {}


def _spent(account: dict[str, dict[str, float]]) -> float:
    return sum(sum(releases.values()) for releases in account.values())
