"""One visit, as the requests that it needs. It leaves the sending to the scheduler."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Generator, Mapping
from typing import Any, Literal, NamedTuple

from fedsift import limits, protocol
from fedsift.common import files
from fedsift.common.words import counted, percent, some
from fedsift.config.policy import budget_of
from fedsift.protocol import Notice, Request
from fedsift.storage.checkpoint import Traffic
from fedsift.storage.standing import Deposit, Frame, KeptSummand, StandingMember
from fedsift.values import Contribution, Schema
from strategies.exchange import checks
from strategies.exchange.sizes import Sizes
from strategies.federation.members import StandingFederation
from strategies.pool import priors
from strategies.statistic import Phase, Totals

_MOST_SIGNINGS = 5
"""In one visit. Two are usual in a revision; other visitors may bring more about."""
_SMALL_REQUESTS = 3000
"""Bytes for the last two requests of a visit."""


class Question(NamedTuple):
    request: Request
    reply: type[protocol.Reply]
    largest: int


class RefusedError(Exception):
    """The site cannot take part as it is."""


Steps = Generator[Question, Any, None]
"""Yields each question, and is sent its checked reply."""


class Visit:
    def __init__(self, federation: StandingFederation, name: str, erasures: list[bytes]) -> None:
        """`erasures` are sealed, for the site to remember."""
        self._federation, self._run = federation, federation.state.run
        self._erasures = erasures
        self.name = name
        self.traffic = Traffic()
        self.news: list[str] = []
        """What the visit has changed, for the log."""
        self.end_with("early", "The federation is changing. Try again.")

    def end_with(self, outcome: Literal["served", "refused", "early"], text: str) -> None:
        """Set the notice with which the visit will end."""
        text = text[: limits.NOTICE_LENGTH]
        self.notice = Notice(run=self._run, outcome=outcome, text=text, ends_visit=True)

    def steps(self) -> Steps:
        """The same sequence as a cohort's. A step that would bring nothing new is passed over."""
        description = yield from self._describe()
        if not self._federation.classes:
            self.end_with("early", "No site has brought labels yet, so there is no model.")
            return
        for _ in range(_MOST_SIGNINGS):
            if lacking := self._federation.lacking(self.name):
                yield from self._sign(lacking)
                continue
            yield from self._compute()
            if not self._federation.lacking(self.name):
                yield from self._serve(description)
                return

    def book(self) -> None:
        """Add the visit to its member's record."""
        if self.name in self._federation.members:
            before = self._member.traffic
            traffic = Traffic(up=before.up + self.traffic.up, down=before.down + self.traffic.down)
            visits = self._member.visits + 1
            self._federation.note(self.name, visits=visits, last_visit=files.now(), traffic=traffic)

    @property
    def _member(self) -> StandingMember:
        return self._federation.members[self.name]

    def _remaining(self) -> tuple[float, float]:
        """What the site may still send and receive. A budget holds for each visit."""
        budget = self._member.profile.budget.within(budget_of(self._federation.settings))
        up = math.inf if budget.up is None else budget.up
        down = math.inf if budget.down is None else budget.down
        return up - self.traffic.up, down - self.traffic.down - _SMALL_REQUESTS

    def _describe(self) -> Generator[Question, Any, protocol.Description]:
        federation = self._federation
        known = self.name in federation.members
        request = protocol.Describe(
            run=self._run,
            terms=federation.terms,
            founding=True,
            edition=self._member.edition if known else "",
            erasures=self._erasures,
        )
        description = yield Question(request, protocol.Description, checks.LARGEST_DESCRIPTION)
        if description.profile or not known:
            try:
                profile = checks.profile_in(description, self.name)
            except ValueError as error:
                raise RefusedError(error) from None
            if cause := federation.objection(profile):
                raise RefusedError(cause)
            federation.describe(profile, description.edition)
            data = "new data" if federation.terms.privacy else f"{profile.n_train} labelled samples"
            self.news.append(f"has {data}" if known else f"is new, with {data}")
        return description

    def _sign(self, lacking: dict[str, Frame]) -> Steps:
        """Get the site's contributions in these frames."""
        federation, profile = self._federation, self._member.profile
        schema = federation.schema(federation.frames_in_use(profile.modalities) | lacking)
        modalities = {name: profile.modalities[name] for name in lacking}
        asked = profile.but(modalities=modalities, moments={}, wide={})
        sizes = Sizes(schema, federation.method)

        up, down = self._remaining()
        spare = up - sizes.scores - sizes.closed
        latest = {name: versions[-1].id for name, versions in federation.state.frames.items()}
        if any(frame.id != latest[name] for name, frame in lacking.items()):
            spare /= 2  # the same will be asked in the proposed frame
        room = int(max(0, min(spare, sizes.signatures(asked))))
        request = protocol.Sign(
            run=self._run, schema_=schema, modalities=sorted(lacking), room=room
        )
        if spare < sizes.least_signatures(asked) or down < 2 * len(request.pack()):
            raise RefusedError("its budget is too small for a visit")

        reply: protocol.Signatures = yield Question(request, protocol.Signatures, room)
        if not checks.contributions_fit(reply.contributions, asked, schema, federation.method):
            raise RefusedError("its signature does not fit the schema")
        deposits = {}
        for name, frame in lacking.items():
            contribution = reply.contributions.get(name, Contribution())
            numbers = contribution.signature.classes if contribution.signature else []
            classes = [schema.classes[number] for number in numbers]
            if not set(classes) <= set(profile.classes):
                raise RefusedError("its signature does not fit the schema")
            edition = self._member.edition
            deposits[frame.id] = Deposit(
                edition=edition, classes=classes, contribution=contribution
            )
        federation.deposit(self.name, deposits)
        if signed := sorted(name for name, sent in reply.contributions.items() if sent.signature):
            self.news.append(f"sent sums of {some(signed)}")

    def _compute(self) -> Steps:
        """Get the site's part of each statistic in which that is missing or out of date."""
        federation = self._federation
        current: dict[str, list[KeptSummand]] = defaultdict(list)
        for schema in federation.summed_schemas():
            for stage, statistic in enumerate(federation.totals(0, schema).statistics):
                member, totals = self._member, federation.totals(stage, schema)
                kept = member.summand(statistic.name, totals.basis_id())
                if not (kept and kept.edition == member.edition):
                    kept = yield from self._summand(totals)
                    others = member.summands.get(statistic.name, [])
                    parts = [part for part in others if part.basis != totals.basis_id()]
                    self._keep(
                        member.summands | {statistic.name: [*parts, kept] if kept else parts}
                    )
                if kept:
                    current[statistic.name].append(kept)
        self._keep(current)

    def _keep(self, summands: Mapping[str, list[KeptSummand]]) -> None:
        summands = {name: parts for name, parts in summands.items() if parts}
        if summands != self._member.summands:
            self._federation.note(self.name, summands=summands)

    def _summand(self, totals: Totals) -> Generator[Question, Any, KeptSummand | None]:
        """The site's part of the next statistic, if it has one."""
        member, statistic, query = self._member, totals.statistics[len(totals)], totals.query()
        if not (query.format.fields and (member.profile.contributes or statistic.from_every_site)):
            return None
        request = protocol.Compute(run=self._run, stage=query.stage, **_briefing(totals))
        blank = protocol.Summand(vector=bytes(query.format.size), statistic=query.name)
        largest = len(blank.pack())
        up, down = self._remaining()
        if statistic.phase == Phase.REFINING and (
            2 * largest > up or 4 * len(request.pack()) > down
        ):
            return None
        if largest > up or len(request.pack()) > down:
            raise RefusedError("its budget is too small for a visit")
        reply: protocol.Summand = yield Question(request, protocol.Summand, largest)
        if not checks.summand_fits(reply, query):
            return None
        return KeptSummand(edition=member.edition, basis=totals.basis_id(), vector=reply.vector)

    def _serve(self, description: protocol.Description) -> Steps:
        """Enrol the site and close with it, unless it has the results of both already."""
        federation, member = self._federation, self._member
        in_use = federation.frames_in_use(member.profile.modalities)
        totals, epoch = federation.totals(), federation.state.epoch
        schema = totals.layout if totals.statistics else federation.schema(in_use)
        sizes = Sizes(schema, federation.method)

        tallies = [(frame.id, federation.tallies[name]) for name, frame in in_use.items()]
        pools = [(frame, tally.stamp, tally.members.get(self.name)) for frame, tally in tallies]
        enrolled = _stamp(member.edition, schema.classes, pools, epoch, *totals.taken.values())
        if not enrolled == description.enrolled == member.enrolled:
            request = self._enrol_request(schema, totals, in_use, enrolled)
            scores: protocol.Scores = yield Question(request, protocol.Scores, sizes.scores)
            federation.note(self.name, trials=scores.trials, enrolled=enrolled)

        hyperparameters = federation.hyperparameters() | totals.hyperparameters
        closed = _stamp(enrolled, hyperparameters)
        size_text = f"The federation has {counted(len(federation.members), 'site')}."
        if closed == description.closed == member.closed:
            self.end_with("served", f"Nothing is new, and the model is current. {size_text}")
            return
        close = protocol.Close(
            run=self._run, base=1, committed=1, hyperparameters=hyperparameters, stamp=closed
        )
        reply: protocol.Closed = yield Question(close, protocol.Closed, sizes.closed)
        self._take_scores(reply, schema)
        federation.note(self.name, closed=closed, epoch=epoch)
        self.end_with("served", f"The model is up to date. {size_text}")

    def _enrol_request(
        self, schema: Schema, totals: Totals, in_use: dict[str, Frame], stamp: str
    ) -> protocol.Enrol:
        federation = self._federation
        fields: dict[str, Any] = _briefing(totals) | {"schema_": schema}
        request = protocol.Enrol(run=self._run, stamp=stamp, **fields)
        deposits = federation.archive.member(self.name).deposits
        seats = {
            name: federation.tallies[name].seat(self.name, deposits[frame.id])
            for name, frame in in_use.items()
        }
        request.priors = priors(seats, self._remaining()[1] - len(request.pack()))
        return request

    def _take_scores(self, reply: protocol.Closed, schema: Schema) -> None:
        profile, scores = self._member.profile, reply.scores
        if self._federation.terms.privacy:
            scores = None
        elif not (scores and checks.scores_add_up(scores, profile, schema, self._federation.terms)):
            raise RefusedError("its final scores do not add up")
        self._federation.note(
            self.name, scores=scores, scored_classes=schema.classes, rho=reply.rho
        )
        if scores and profile.n_test and not self._federation.terms.reading.task:
            self.news.append(f"has a new model, at {percent(scores.correct / profile.n_test)}")
        else:
            self.news.append("has a new model")


def _briefing(totals: Totals) -> dict[str, Any]:
    return {"schema_": totals.layout, "sites": totals.sites, "totals": list(totals.taken.values())}


def _stamp(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
