"""What every step of a cohort's run works with."""

from collections.abc import Mapping
from typing import Any, TypeVar

from fedsift.common.records import Array
from fedsift.errors import UserError
from fedsift.protocol import Bids, Describe, Scores, Step
from fedsift.storage.checkpoint import Checkpoint
from strategies.aggregation import aggregator_for
from strategies.exchange.journal import Journal
from strategies.exchange.link import Link
from strategies.hooks import Hooks
from strategies.method import method_of
from strategies.parts import Part
from strategies.rounds.budgets import Budgets

S = TypeVar("S", bound=Step)


class Session:
    def __init__(self, strategy: Hooks, state: Checkpoint, link: Link, journal: Journal) -> None:
        self.strategy, self.settings = strategy, strategy.settings
        self.state, self.terms = state, state.terms
        self.link, self.journal = link, journal
        self.method = method_of(state.terms)
        self.aggregator = aggregator_for(state.terms.privacy)
        self.budgets = Budgets(state, self.method, journal)
        self.totals = self.method.totals(state.schema_, state.sums.sites, self.aggregator.noise)
        self.totals.parts = state.sums.parts
        for total in state.sums.totals:
            self.totals.take(total)
        self._may_stop = strategy.config()["rounds"] == "auto"

    @property
    def stopped(self) -> bool:
        """Whether the run ends early, since more rounds would not help."""
        return self._may_stop and self.state.settled

    @property
    def finished(self) -> bool:
        return self.state.round >= self.terms.rounds or self.stopped

    def meet(self) -> list[str]:
        """Meet the sites that have connected, and return their names."""
        request = Describe(run=self.state.run, terms=self.terms)
        arrivals = self.link.meet(request, self.settings.deadline)
        self.check_erasures()
        return arrivals

    def check_erasures(self) -> None:
        roll = self.link.roll
        if erased := {name for name, _ in roll.erasures} & roll.revoked & set(self.state.members):
            raise UserError(
                f"Site {min(erased)!r} is to be erased, but cannot be taken out of this run's"
                f" scales and trained weights. Delete {self.journal.out} and start a new run,"
                " which replaces the other sites' models."
            )

    def enrolled(self) -> list[str]:
        """The members that are connected and have their enrolment."""
        members = self.state.members
        online = self.link.online() & set(members)
        return sorted(name for name in online if members[name].generation)

    def expected(self) -> set[str]:
        """The members that count for a quorum: all but the revoked."""
        return set(self.state.members) - self.link.roll.revoked

    def trusted_trials(self, replies: Mapping[str, Scores | Bids]) -> list[Array]:
        trials = [
            reply.trials for site, reply in replies.items() if not self.state.members[site].doubted
        ]
        return [numbers for numbers in trials if numbers is not None]

    def part(self, name: str) -> Part:
        return Part(name, self.state.parts[name], self.terms.plan.bits)

    def briefing(self, site: str) -> dict[str, Any]:
        """The fields of a request that brings a site the totals that it lacks."""
        sums, first = self.state.sums, self.state.members[site].totals_held
        return {
            "schema_": self.state.schema_,
            "sites": sums.sites,
            "first": first,
            "totals": sums.totals[first:],
        }

    def step(self, kind: type[S], site: str, round: int, **fields: Any) -> S:
        """A request that builds on the site's last acknowledged step."""
        member = self.state.members[site]
        return kind(
            run=self.state.run,
            round=round,
            base=member.generation,
            committed=member.committed,
            hyperparameters=self.state.hyperparameters | self.totals.hyperparameters,
            **fields,
        )
