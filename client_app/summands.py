"""A site's part of each statistic: computed by the method, and passed through the aggregator."""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import NoReturn

import numpy as np

from client_app.home import Home
from client_app.local_data import LocalData, with_modalities
from client_app.release import Release
from fedsift.common.records import Array
from fedsift.config.policy import RefusalError
from fedsift.errors import UserError
from fedsift.models.inputs import Inputs
from fedsift.privacy.vectors import Arrays
from fedsift.protocol import Reply, SecureStep
from fedsift.storage.site import Received, Vector, Visit
from fedsift.storage.store import Store
from fedsift.values import FinalScores, Schema, Total
from strategies.aggregation import Participant, Query, aggregator_for
from strategies.method import Method
from strategies.statistic import Phase, Room, SiteData, Statistic, Totals

_RELEASED = 2 / 3
_LEAST_LEFT = 0.005
"""With less of its budget left than this, a sum would be mostly noise."""


class Summands:
    def __init__(
        self,
        home: Home,
        store: Store,
        data: LocalData,
        release: Release,
        method: Method,
        trials: Callable[[], Array | None],
        scores: Callable[[dict[str, float]], FinalScores],
    ) -> None:
        """`trials` and `scores` are those of the site's own model."""
        self._home, self._store, self._data = home, store, data
        self._release = release
        self._method, self._terms = method, method.terms
        self._trials, self._scores = trials, scores
        self._aggregator = aggregator_for(method.terms.privacy)
        self._inputs: tuple[object, Inputs] | None = None
        """The latest, with what they were made for. Statistics in a row read the same."""
        self._latest: Totals | None = None

    # ---- Totals ----

    def totals(self, layout: Schema, received: Received) -> Totals:
        """The latest are taken further if they can be, since each total takes some work."""
        totals, basis = self._latest, (layout.pack(), received.sites)
        is_behind = (
            totals is not None and [*totals.taken.values()] == received.totals[: len(totals)]
        )
        if totals is None or not is_behind or (totals.layout.pack(), totals.sites) != basis:
            totals = self._latest = self._method.totals(
                layout, received.sites, self._aggregator.noise
            )
        if len(received.totals) > len(totals.statistics):
            raise UserError("The coordinator sends more totals than the run has statistics.")
        for total in received.totals[len(totals) :]:
            totals.take(total)
        return totals

    def others(self, totals: Totals, counted: Collection[int]) -> dict[str, Arrays]:
        """The totals without the site's part in those that count it."""
        vectors = {}
        for stage, name in enumerate(totals.taken):
            if stage in counted and (kept := self._store.find(Vector, f"exact-{name}")):
                vectors[name] = kept.packed
        return totals.without(vectors)

    # ---- What leaves ----

    def summand(self, totals: Totals, inbox: Sequence[bytes]) -> bytes:
        """The site's part of the next statistic. Empty from a visitor that cannot afford it."""
        query = totals.query()
        if self._terms.standing:
            name = self._release_name(query.name, totals.basis_id())
            query = query._replace(name=name, share=self._share_of(name, query.share))
            if not self._affords([query.name], [query.share]):
                return b""
        return self._send(totals, query, inbox)

    def answer(self, step: SecureStep) -> Reply:
        return self._aggregator.answer(self._participant, step)

    def noised_alone(self, schema: Schema, names: Sequence[str]) -> Totals:
        """A visitor's own noisy sums of these local statistics, if it affords them all."""
        totals = self._method.totals(schema, 1, self._aggregator.noise, local=True)
        basis = hashlib.sha256(schema.pack()).hexdigest()[:12]
        wanted = [statistic.name for statistic in totals.statistics if statistic.name in names]
        releases = {name: self._release_name(name, basis) for name in wanted}
        shares = {name: self._share_of(releases[name], totals.shares[name]) for name in wanted}
        if not self._affords(releases.values(), [*shares.values()]):
            return totals
        totals.shares = {**totals.shares, **shares}

        while releases.keys() - totals.taken.keys():
            query, vector = totals.query(), b""
            if query.name in releases:
                vector = self._send(totals, query._replace(name=releases[query.name]), [])
            totals.take(Total(vector=vector, sites=1, threshold=1))
        return totals

    def arrays(self, totals: Totals, modalities: Collection[str] | None = None) -> Arrays:
        """The site's part of the next statistic, before any mask or noise."""
        statistic = totals.statistics[len(totals)]
        self._check_protection(statistic)
        if modalities is None:
            modalities = self._participant.modalities
        arrays = statistic.compute(self._site_data(statistic, modalities, totals.schema), totals)
        if statistic.phase == Phase.AFTER_CLOSE:  # the scores
            return arrays
        return self._release.summand(statistic.name, arrays, totals.schema)

    # ---- Privacy spent ----

    def spent(self) -> float:
        """The rho of this run's releases."""
        return sum(self._aggregator.releases(self._participant).values())

    def affords_run(self) -> bool:
        """Whether the owner's epsilon covers the rest of this run, or a visitor's first sums."""
        if self._terms.standing:
            return self.spent() > 0 or self.affords_edition()
        return self._aggregator.affords(self._participant, self._aggregator.rho - self.spent())

    def affords_edition(self) -> bool:
        """Whether the study's and the owner's epsilon cover making every sum anew."""
        if not self._terms.noised:
            return True
        paid = self._aggregator.releases(self._participant)
        editions = max(Counter(map(_statistic_of, paid)).values(), default=0)
        share_left = (1 - _RELEASED) ** editions
        left = self._aggregator.rho - self.spent()
        if share_left <= _LEAST_LEFT or left < 0.999 * share_left * self._aggregator.rho:
            return False
        return self._aggregator.affords(self._participant, _RELEASED * left)

    def _share_of(self, release: str, lifelong: float) -> float:
        """A visitor's share of the study's budget for one release of a statistic.

        Each takes two thirds of what the statistic has left, so that all stay within `lifelong`.
        """
        if not self._terms.noised:
            return lifelong
        paid = self._aggregator.releases(self._participant)
        if release in paid:
            return paid[release] / self._aggregator.rho
        statistic = _statistic_of(release)
        spent = sum(rho for name, rho in paid.items() if _statistic_of(name) == statistic)
        left = lifelong - spent / self._aggregator.rho
        return _RELEASED * left if left > _LEAST_LEFT * lifelong else 0.0

    def _affords(self, releases: Collection[str], shares: Sequence[float]) -> bool:
        paid = self._aggregator.releases(self._participant)
        unpaid = [share for name, share in zip(releases, shares, strict=True) if name not in paid]
        cost = self._aggregator.rho * sum(unpaid)
        return all(shares) and self._aggregator.affords(self._participant, cost)

    def _release_name(self, statistic: str, basis: str) -> str:
        """A visitor draws noise once for each edition of its data, and each basis."""
        return f"{self._store.load(Visit).edition}-{basis}-{statistic}"

    # ---- Computing ----

    @cached_property
    def _participant(self) -> Participant:
        home, data = self._home, self._data
        # Under noise, what a site adds must not depend on any count.
        held = data.samples.columns if self._terms.noised else data.training.summarised
        modalities = sorted(held.keys() - data.private)
        return Participant(home.name, self._store, home.policy, home.keys, modalities)

    def _send(self, totals: Totals, query: Query, inbox: Sequence[bytes]) -> bytes:
        def exact(modalities: Collection[str], _sharers: int) -> Array:
            vector = query.format.encode(self.arrays(totals, modalities))
            if not self._terms.standing:  # to take the site's part out of the total again
                self._store.save(Vector(packed=query.format.pack(vector)), f"exact-{query.name}")
            return vector

        return query.format.pack(self._aggregator.send(self._participant, query, exact, inbox))

    def _check_protection(self, statistic: Statistic) -> None:
        given = {"nothing": True, "secure-sum": self._terms.masked, "epsilon": self._terms.noised}
        if not given[statistic.needs]:
            reason = f"a statistic that needs {statistic.needs} does not leave it without"
            raise RefusalError(reason, f"It is '{statistic.name}'.")

    def _site_data(
        self, statistic: Statistic, modalities: Collection[str], schema: Schema
    ) -> SiteData:
        """Screened samples; or under noise, where none may affect another, the unscreened."""
        data, on_test = self._data, statistic.rows == "test"
        modalities = set(modalities) - data.private
        if not self._terms.noised:
            screened = data.test if on_test else data.training
            samples = screened.summarisable(modalities)
            if statistic.rows == "complete":
                samples = with_modalities(data.complete.samples, modalities)
            weights, trials, scores = np.ones(len(samples)), self._trials, self._scores
        else:
            rows = data.samples.test_rows if on_test else data.samples.train_rows
            samples = with_modalities(data.samples.take(rows, keep_empty=True), modalities)
            units = samples.units
            weights, trials, scores = 1 / np.bincount(units)[units], _unbounded, _unbounded

        def inputs(schema: Schema) -> Inputs:
            key = schema.pack(), modalities, statistic.rows
            if self._inputs is None or self._inputs[0] != key:
                if self._terms.noised:
                    self._inputs = key, Inputs(samples, schema, data.reading)
                elif statistic.rows == "complete":
                    self._inputs = key, Inputs(samples, data.schema_at_site(schema), data.reading)
                else:
                    self._inputs = key, data.inputs_to_summarise(screened, modalities, schema)
            return self._inputs[1]

        classes = len(data.training.samples.classes)
        withheld = data.complete.withheld if statistic.rows == "complete" else 0

        def rooms(name: str) -> dict[str, Room]:
            return self._release.allowance.room(f"sum of {name}", schema)

        return SiteData(
            samples,
            classes,
            weights,
            rooms(statistic.name),
            rooms,
            withheld,
            inputs,
            trials,
            scores,
        )


def _unbounded(*_: object) -> NoReturn:
    raise UserError("Noise cannot cover what a site's own model gives: one sample may move it far.")


def _statistic_of(release: str) -> str:
    return release.split("-", 2)[-1]
