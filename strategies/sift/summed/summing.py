"""The coordinator's side of one sum. Each exchange is saved, so a resumed run asks the same."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

from fedsift import protocol
from fedsift.config.settings import Settings
from fedsift.errors import RunError
from fedsift.privacy import masking
from fedsift.protocol import Reply, Request
from fedsift.values import Total
from strategies.loop import run as loop
from strategies.loop.journal import Journal
from strategies.loop.link import Link
from strategies.loop.state import OpenSum, State, Summing
from strategies.sift.summed.course import OPTIONAL, Course

R = TypeVar("R", bound=Reply)
_SLACK = 300
"""Bytes for a reply's wrapping and signature."""


class TooFewError(RunError):
    pass


@dataclass
class Adder:
    state: State
    course: Course
    settings: Settings
    link: Link
    journal: Journal
    meet: Callable[[], object]

    @property
    def progress(self) -> Summing:
        assert self.state.summing
        return self.state.summing

    def next_total(self) -> None:
        try:
            total, sites = self._masked() if self.course.privacy.secure_sum else self._open()
        except TooFewError:
            if self.course.stage not in OPTIONAL:
                raise
            total, sites = Total(vector=b"", sites=0, threshold=1), []
        self.course.take([total])
        self.progress.totals.append(total)
        self.progress.counted.append(sites)
        self.progress.current = OpenSum()
        self.journal.save(self.state)

    def briefing(self, site: str) -> dict[str, Any]:
        """The run's terms, and the totals that the site lacks."""
        progress, first = self.progress, self.progress.held.get(site, 0)
        return {
            "run": self.state.run,
            "schema_": self.state.schema_,
            "plan": self.state.plan,
            "sites": progress.sites,
            "first": first,
            "totals": progress.totals[first:],
            "counted": [at for at, sites in enumerate(progress.counted) if site in sites],
        }

    def _open(self) -> tuple[Total, list[str]]:
        """Each site has added all the noise that it needs."""
        sites = self._candidates()
        needed = max(1, math.ceil(self.settings.quorum * len(sites)))
        vector, came = self._add(sites, lambda _: [], needed)
        return Total(vector=vector, sites=len(came), threshold=1), came

    def _masked(self) -> tuple[Total, list[str]]:
        now, stage = self.progress.current, len(self.progress.totals)
        head: dict[str, Any] = {"run": self.state.run, "stage": stage}
        if not now.peers:
            self._choose_peers(protocol.Advertise(**head))
        names, count = [peer.name for peer in now.peers], len(now.peers)
        if not now.envelopes:
            share = protocol.Share(**head, peers=now.peers, threshold=now.threshold)
            shares = self.ask(
                names,
                lambda _: share,
                protocol.Shares,
                (masking.ENVELOPE + 2) * count,
                now.threshold,
                lambda reply: [*map(len, reply.envelopes)] == [masking.ENVELOPE] * count,
            )
            now.envelopes = {name: reply.envelopes for name, reply in shares.items()}
            self.journal.save(self.state)
        if not now.survivors:

            def inbox(site: str) -> list[bytes]:
                at = names.index(site)
                return [now.envelopes[each][at] if each in now.envelopes else b"" for each in names]

            masked, came = self._add(now.envelopes, inbox, now.threshold)
            self._check_modalities(came)
            now.masked, now.survivors = masked, came
            self.journal.save(self.state)
        survivors = [names.index(name) for name in now.survivors]
        if not now.signatures:
            confirm = protocol.Confirm(**head, survivors=survivors)
            signed = self.ask(
                now.survivors, lambda _: confirm, protocol.Confirmation, 0, now.threshold
            )
            now.signatures = [(names.index(name), each.signature) for name, each in signed.items()]
            self.journal.save(self.state)
        unmask = protocol.Unmask(**head, signatures=now.signatures)
        reveals = self.ask(
            [names[at] for at, _ in now.signatures],
            lambda _: unmask,
            protocol.Reveal,
            (masking.SEED + 2) * count,
            now.threshold,
            lambda reply: [*map(len, reply.shares)] == [masking.SEED] * len(now.envelopes),
        )
        form = self.course.format(self.course.stage)
        try:
            vector = masking.unmasked(
                form.unpack(now.masked),
                {
                    at: peer.advert
                    for at, peer in enumerate(now.peers)
                    if peer.name in now.envelopes
                },
                survivors,
                {names.index(name): reveals[name].shares for name in [*reveals][: now.threshold]},
                protocol.context_of(self.state.run, stage),
            )
        except ValueError as error:
            raise RunError(f"A site has spoiled the sum: {error}. Start a new run.") from None
        total = Total(vector=form.pack(vector), sites=len(survivors), threshold=now.threshold)
        return total, now.survivors

    def _choose_peers(self, request: protocol.Advertise) -> None:
        fewest = {
            name: self.link.descriptions.get(
                name, self.state.members[name].description
            ).fewest_sites
            for name in self._candidates()
        }
        needed = max(min(fewest.values(), default=2), math.ceil(self.settings.quorum * len(fewest)))
        adverts = self.ask(fewest, lambda _: request, protocol.Advert, 2**16, needed)
        if not (names := masking.willing({name: fewest[name] for name in adverts})):
            raise TooFewError("Too few sites are here for their `min-sites`. Add --resume later.")
        now, keys = self.progress.current, self.link.roll.credentials
        now.threshold = masking.threshold_of(len(names), max(fewest[name] for name in names))
        now.peers = [
            protocol.Peer(name=n, advert=adverts[n], credential=keys.get(n)) for n in names
        ]
        self.journal.save(self.state)

    def _check_modalities(self, came: list[str]) -> None:
        """Sites would refuse to confirm, and then could not be asked again."""
        now = self.progress.current
        sharers = {at: p.advert for at, p in enumerate(now.peers) if p.name in now.envelopes}
        survivors = [at for at in sharers if now.peers[at].name in came]
        for at, modality in masking.exposed(sharers, survivors).items():
            raise TooFewError(
                f"Fewer than {sharers[at].fewest} sites with {modality!r} are left in the sum. When"
                " the others are back, add --resume."
            )

    def _candidates(self) -> list[str]:
        """Each sum's range is set by the one before, so a site that missed that has no part."""
        members, counted = self.state.members, self.progress.counted
        if self.course.stage == "scores" and not self.course.privacy.epsilon:
            return sorted(self.progress.served)
        if counted and self.course.stage not in OPTIONAL:
            return counted[-1]
        able = [name for name in sorted(members) if members[name].description.contributes]
        return [name for name in able if not counted or name in counted[0]]

    def _add(
        self, sites: Collection[str], inbox: Callable[[str], list[bytes]], needed: int
    ) -> tuple[bytes, list[str]]:
        form, stage = self.course.format(self.course.stage), len(self.progress.totals)
        replies = self.ask(
            sites,
            lambda site: protocol.Add(**self.briefing(site), stage=stage, inbox=inbox(site)),
            protocol.Summand,
            form.size,
            needed,
            lambda reply: len(reply.vector) == form.size,
        )
        total = sum((form.unpack(each.vector) for each in replies.values()), form.encode({}))
        return form.pack(total), list(replies)

    def ask(
        self,
        sites: Collection[str],
        request: Callable[[str], Request],
        kind: type[R],
        size: int,
        needed: int,
        valid: Callable[[R], bool] = lambda _: True,
    ) -> dict[str, R]:
        """Replies from at least `needed` of these sites, in order of name."""
        replies: dict[str, R] = {}
        optional = kind is protocol.Ready or self.course.stage in OPTIONAL
        link, settings = self.link, self.settings

        def enough() -> bool:
            self.meet()
            return len(link.online() & {*sites} | {*replies}) >= needed or bool(link.hopeless)

        for _ in range(loop.ATTEMPTS):
            if len(sites) < needed or not loop.wait_until(enough, settings.wait * (not optional)):
                break
            requests = {site: request(site) for site in link.online() & {*sites} - {*replies}}
            requests = {s: r for s, r in requests.items() if self._affords(s, r, size + _SLACK)}
            largest = dict.fromkeys(requests, size + _SLACK)
            seconds = settings.deadline if self.progress.totals else settings.wait
            for site, reply in link.ask(requests, kind, largest, seconds).items():
                if not valid(reply):
                    self.journal.trouble(site, "was refused", "its reply has the wrong length")
                    continue
                replies[site] = reply
                if isinstance(requests[site], protocol.Briefing):
                    self.progress.held[site] = len(self.progress.totals)
            lost, link.lost_stores = link.lost_stores, set()
            self.progress.held |= dict.fromkeys(lost, 0)
            if len(replies) >= needed and not lost:
                break
        if len(replies) < needed:
            causes = [
                f"\n  {t['site']!r} {t['kind']}: {t['cause']}" for t in self.journal.troubles[-5:]
            ]
            raise TooFewError(
                f"Only {len(replies)} sites answered, and the sum needs {needed}. When they are"
                f" back, add --resume.{''.join(causes)}"
            )
        return dict(sorted(replies.items()))

    def _affords(self, site: str, request: Request, up: int) -> bool:
        limits, spent = self.state.members[site].budget, self.journal.traffic[site]
        up = min(up, 2 * _SLACK) if isinstance(request, protocol.Advertise) else up
        over = limits.up is not None and spent.up + spent.unbooked[0] + up > limits.up
        if limits.down is not None:
            over |= spent.down + spent.unbooked[1] + len(request.pack()) > limits.down
        if over:
            self.journal.trouble(site, "dropped out", "its budget is too small for the next sum")
        return not over
