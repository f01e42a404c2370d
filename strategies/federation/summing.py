"""Summing statistics over a cohort: who is asked, how often, and for how long."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

from fedsift import protocol
from fedsift.protocol import Reply, Request
from fedsift.storage.checkpoint import OpenSum
from fedsift.values import Total
from strategies.aggregation import Query, TooFewError
from strategies.exchange import checks
from strategies.exchange.link import ATTEMPTS, wait_until
from strategies.rounds import enrolment
from strategies.rounds.budgets import room
from strategies.rounds.closing import closed_sites
from strategies.rounds.session import Session
from strategies.statistic import Phase, Statistic

log = logging.getLogger("fedsift")
R = TypeVar("R", bound=Reply)

_WRAPPING = 300
"""Bytes for a reply's wrapping and signature."""


def sum_statistics(session: Session, phase: Phase) -> None:
    """Sum the statistics up to this phase that have no total yet."""
    sums, totals = session.state.sums, session.totals
    while (statistic := totals.next) and statistic.phase <= phase:
        if not sums.totals:  # so that a resumed run keeps its name, and sites spend nothing twice
            session.journal.save(session.state)
        query = totals.query()
        total, sites = _total(session, statistic, query)
        totals.take(total)
        sums.totals.append(total)
        sums.counted.append(sites)
        sums.current = OpenSum()
        if sites or query.format.fields:
            session.journal.save(session.state)


def _total(session: Session, statistic: Statistic, query: Query) -> tuple[Total, list[str]]:
    """The total, and the sites that are in it."""
    nothing = Total(vector=b"", sites=0, threshold=1)
    if statistic.phase == Phase.REFINING and not query.format.fields:
        return nothing, []
    try:
        total, sites = session.aggregator.total(_Exchange(session, statistic, query), query)
    except TooFewError:
        if statistic.phase == Phase.BEFORE_MODEL:
            raise
        return nothing, []
    log.info("The sum of %s has %d sites.", statistic.name, total.sites)
    return total, sites


class _Exchange:
    """An aggregator's line to a cohort."""

    def __init__(self, session: Session, statistic: Statistic, query: Query) -> None:
        self._session, self._query = session, query
        self._required = statistic.phase == Phase.BEFORE_MODEL
        self._keeps_parts = statistic.by_site and not session.terms.privacy
        self.run = session.state.run
        self.progress = session.state.sums.current
        self.credentials = session.link.roll.credentials
        min_sites = {}
        for name in _candidates(session, statistic, query):
            profile = session.link.profiles.get(name, session.state.members[name].profile)
            min_sites[name] = profile.min_sites
        self.min_sites: Mapping[str, int] = min_sites
        self.quorum = max(1, math.ceil(session.settings.quorum * len(self.min_sites)))

    def save(self) -> None:
        self._session.journal.save(self._session.state)

    def summands(self, inboxes: Mapping[str, list[bytes]], needed: int) -> dict[str, bytes]:
        query = self._query
        requests = {
            site: protocol.Compute(
                run=self.run, stage=query.stage, inbox=inbox, **self._session.briefing(site)
            )
            for site, inbox in inboxes.items()
        }
        replies = self.ask(
            requests,
            protocol.Summand,
            query.format.size,
            needed,
            partial(checks.summand_fits, query=query),
        )
        vectors = {site: reply.vector for site, reply in replies.items()}
        if self._keeps_parts:
            self._session.state.sums.parts[query.name] = vectors
        return vectors

    def ask(
        self,
        requests: Mapping[str, Request],
        kind: type[R],
        size: int,
        needed: int,
        valid: Callable[[R], bool] = lambda _: True,
    ) -> dict[str, R]:
        session, settings = self._session, self._session.settings
        state, link = session.state, session.link
        replies: dict[str, R] = {}

        def enough_are_here() -> bool:
            enrolment.admit(session, session.meet())
            here = link.online() & requests.keys() | replies.keys()
            return len(here) >= needed or bool(link.hopeless)

        for _ in range(ATTEMPTS):
            patience = settings.wait if self._required else 0
            if len(requests) < needed or not wait_until(enough_are_here, patience):
                break
            outgoing = {}
            for site in sorted(link.online() & requests.keys() - replies.keys()):
                request = requests[site]
                if isinstance(request, protocol.Briefing):  # the site may have lost its totals
                    request = request.but(**session.briefing(site))
                if self._affords(site, request, size):
                    outgoing[site] = request

            largest = dict.fromkeys(outgoing, size + _WRAPPING)
            seconds = settings.deadline if state.sums.totals else settings.wait
            for site, reply in link.ask(outgoing, kind, largest, seconds).items():
                if not valid(reply):
                    session.journal.trouble(site, "was refused", "its reply has the wrong length")
                    continue
                replies[site] = reply
                if isinstance(outgoing[site], protocol.Briefing):
                    state.members[site].totals_held = len(state.sums.totals)
            if len(replies) >= needed and not link.lost_stores:
                break

        if len(replies) < needed:
            raise TooFewError(
                f"Only {len(replies)} sites answered, and the sum needs {needed}. When they are"
                f" back, add --resume.{session.journal.latest_troubles()}"
            )
        return dict(sorted(replies.items()))

    def _affords(self, site: str, request: Request, size: int) -> bool:
        if isinstance(request, protocol.Advertise):  # its limit is far above its usual size
            size = _WRAPPING
        up, down = self._session.budgets.remaining(site)
        if size + _WRAPPING <= up and (down == math.inf or len(request.pack()) <= down):
            return True
        cause = "its budget is too small for the next sum"
        self._session.journal.trouble(site, "dropped out", cause)
        return False


def _candidates(session: Session, statistic: Statistic, query: Query) -> list[str]:
    """The sites that may add to a statistic.

    Each sum's range is set by the one before, so a site that missed that has no part in it.
    """
    members, counted = session.state.members, session.state.sums.counted
    if statistic.from_every_site:
        sites = set(members)
    elif not counted or session.totals.statistics[0].phase != Phase.BEFORE_MODEL:
        sites = {name for name, member in members.items() if member.profile.contributes}
    else:
        sites = set(counted[-1 if statistic.phase == Phase.BEFORE_MODEL else 0])
    if statistic.phase == Phase.AFTER_CLOSE:
        sites &= closed_sites(session)
    sites &= members.keys()
    if statistic.phase == Phase.REFINING:
        sites = {site for site in sites if _has_spare_budget(session, site, query)}
    return sorted(sites)


def _has_spare_budget(session: Session, site: str, query: Query) -> bool:
    """Whether the exchange takes at most half of what the site's enrolment and close leave."""
    member = session.state.members[site]
    if member.budget.up is None and member.budget.down is None:
        return True
    needed_up, needed_down = session.budgets.least(member.profile, defaultdict(int))
    request = protocol.Compute(run=session.state.run, stage=query.stage, **session.briefing(site))
    size = query.format.size + _WRAPPING
    spare_up, spare_down = room(member.budget.up, needed_up), room(member.budget.down, needed_down)
    return 2 * size <= spare_up and 2 * (len(request.pack()) + size) <= spare_down
