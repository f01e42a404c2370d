"""What every stage of a run works with, and the step that all of them send."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from fedsift.config.settings import Settings
from fedsift.protocol import Describe, Parcel, Step
from strategies.loop.budget import Budgets
from strategies.loop.hooks import Hooks
from strategies.loop.journal import Journal
from strategies.loop.link import Link
from strategies.loop.state import State

S = TypeVar("S", bound=Step)


@dataclass
class Session:
    hooks: Hooks
    settings: Settings
    state: State
    link: Link
    journal: Journal
    describe: Describe
    may_stop: bool
    """The run ends as soon as it has settled."""

    @property
    def finished(self) -> bool:
        return self.state.round >= self.settings.most_rounds or self.stopped

    @property
    def stopped(self) -> bool:
        return self.may_stop and self.state.settled

    @cached_property
    def budgets(self) -> Budgets:
        return Budgets(self.state, self.journal, self.describe)

    def enrolled(self) -> list[str]:
        """The members that are connected and have their enrolment."""
        members = self.state.members
        return sorted(
            name for name in self.link.online() & set(members) if members[name].generation
        )

    def expected(self) -> set[str]:
        """The members that count for a quorum: all but the revoked."""
        return set(self.state.members) - self.link.roll.revoked

    def step(self, kind: type[S], site: str, round: int, **fields: Any) -> S:
        member = self.state.members[site]
        base, committed = member.generation, member.committed
        fields["advice"] = self.state.advice
        return kind(run=self.state.run, round=round, base=base, committed=committed, **fields)

    def with_deliveries(self, step: S, site: str, room: float) -> S:
        """Add what the site is missing, as far as `room` bytes allow, the longest unused first."""
        held, used = self.state.members[site].held, self.state.members[site].last_used
        if room < float("inf"):
            room -= len(step.pack()) + 16
        for part, group in sorted(self.wanted(site), key=lambda each: used.get(each[0], 0)):
            version = held.get(part, {}).get(str(group))
            if delivery := self.state.parts[part].encoders[group].delivery(part, group, version):
                size = len(delivery.pack()) if room < float("inf") else 0
                if size <= room:
                    step.deliveries.append(delivery)
                    room -= size
        for parcel in self._parcels(site):
            size = len(parcel.pack()) + 10 if room < float("inf") else 0
            if size <= room:
                step.parcels.append(parcel)
                room -= size
        return step

    def _parcels(self, site: str) -> list[Parcel]:
        """The strategy's own arrays that the site lacks."""
        held = self.state.members[site].parcels
        return [
            Parcel(part=name, arrays=part.encoders[part.members[site]].arrays)
            for name, part in self.state.parts.items()
            if site in part.members
            and (wanted := part.parcel_of(site))
            and wanted != held.get(name)
        ]

    def wanted(self, site: str) -> list[tuple[str, int]]:
        """The (part, group) encoders that a site should hold."""
        every = range(self.state.plan.candidates)
        return [
            (name, group)
            for name, part in self.state.parts.items()
            if site in part.members
            for group in (every if len(every) > 1 else [part.members[site]])
        ]

    def current(self, site: str, step: Step | None = None) -> set[str]:
        """The parts that a site holds in their latest version, once it has taken `step`."""
        deliveries, parcels = (step.deliveries, step.parcels) if step else ([], [])
        lacking = {each.part for each in self._parcels(site)} - {each.part for each in parcels}
        held, parts = self.state.members[site].held, self.state.parts
        coming = {(delivery.part, delivery.group) for delivery in deliveries}
        wanted = self.wanted(site)
        return ({part for part, _ in wanted} - lacking) - {
            part
            for part, group in wanted
            if (part, group) not in coming
            and held.get(part, {}).get(str(group)) != parts[part].encoders[group].version
        }

    def acknowledge(self, site: str, step: Step) -> None:
        """The site has answered, so its store has moved on and holds the deliveries."""
        member = self.state.members[site]
        member.generation = step.base + 1
        for delivery in step.deliveries:
            version = self.state.parts[delivery.part].encoders[delivery.group].version
            others = member.held.get(delivery.part, {}) if self.state.plan.candidates > 1 else {}
            member.held[delivery.part] = others | {str(delivery.group): version}
        for parcel in step.parcels:
            member.parcels[parcel.part] = self.state.parts[parcel.part].parcel_of(site) or (0, 0)
