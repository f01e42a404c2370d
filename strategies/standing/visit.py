"""One visit, as the requests that it needs. It leaves the sending to the desk."""

import hashlib
import math
from collections.abc import Generator
from typing import Any, NamedTuple

from fedsift import protocol
from fedsift.common import files
from fedsift.common.words import percent, some
from fedsift.config.policy import budget_of
from fedsift.protocol import Notice, Request
from strategies.loop import budget
from strategies.loop.enrolment import fits
from strategies.loop.link import LARGEST_DESCRIPTION, check_identity
from strategies.loop.results import adds_up
from strategies.loop.state import Traffic
from strategies.sift.pooling import portions
from strategies.standing.archive import Contribution, Frame
from strategies.standing.federation import Federation

_MOST_CONTRIBUTIONS = 5
"""In one visit. Two are usual in a revision; other visitors may bring more about."""
_SMALL_REQUESTS = 3000
"""Bytes for the last two requests of a visit."""


class Ask(NamedTuple):
    request: Request
    reply: type[protocol.Reply]
    largest: int


class RefusedError(Exception):
    """The site cannot take part as it is."""


Steps = Generator[Ask, Any, None]


class Visit:
    def __init__(self, federation: Federation, name: str) -> None:
        self._federation, self.name, self._run = federation, name, federation.charter.run
        self.traffic = Traffic()
        self.news: list[str] = []
        """What the visit has changed, for the log."""
        self.notice = self.closing("early", "The federation is changing. Try again.")

    def closing(self, outcome: str, text: str) -> Notice:
        return Notice.model_validate(
            {"run": self._run, "outcome": outcome, "text": text[:2000], "ends_visit": True}
        )

    def steps(self) -> Steps:
        federation = self._federation
        greeting = yield from self._greet()
        if not federation.classes:
            self.notice = self.closing(
                "early", "No site has brought labels yet, so there is no model."
            )
            return
        for _ in range(_MOST_CONTRIBUTIONS):
            if not (lacking := federation.lacking(self.name)):
                yield from self._serve(greeting)
                return
            yield from self._contribute(lacking)

    def book(self) -> None:
        if member := self._federation.members.get(self.name):
            total = Traffic(
                up=member.traffic.up + self.traffic.up, down=member.traffic.down + self.traffic.down
            )
            self._federation.note(
                self.name, visits=member.visits + 1, last_visit=files.now(), traffic=total
            )

    @property
    def _site(self) -> protocol.Description:
        return self._federation.members[self.name].description

    def _left(self) -> tuple[float, float]:
        """A budget holds for each visit."""
        limits = self._site.budget.within(budget_of(self._federation.settings))
        up, down = (math.inf if limit is None else limit for limit in (limits.up, limits.down))
        return up - self.traffic.up, down - self.traffic.down - _SMALL_REQUESTS

    def _greet(self) -> Generator[Ask, Any, protocol.Greeting]:
        federation, known = self._federation, self._federation.members.get(self.name)
        request = protocol.Greet(
            run=self._run,
            version=protocol.VERSION,
            reading=federation.reading,
            sums=True,
            privacy=federation.privacy,
            strategy=federation.strategy.name,
            plan=federation.plan,
            edition=known.edition if known else "",
        )
        greeting: protocol.Greeting = yield Ask(request, protocol.Greeting, LARGEST_DESCRIPTION)
        if site := greeting.description:
            try:
                check_identity(site, self.name)
            except ValueError as error:
                raise RefusedError(error) from None
            if cause := federation.objection(site):
                raise RefusedError(cause)
            federation.describe(site, greeting.edition)
            self.news.append(
                f"{'has' if known else 'is new, with'} "
                + ("new data" if federation.privacy else f"{site.n_train} labelled samples")
            )
        elif not known:
            raise RefusedError("it did not describe its data")
        return greeting

    def _contribute(self, lacking: dict[str, Frame]) -> Steps:
        federation, site = self._federation, self._site
        schema = federation.schema(federation.frames(site.modalities) | lacking)
        sizes = budget.Sizes(schema, federation.plan)
        asked = site.but(modalities={m: site.modalities[m] for m in lacking}, moments={}, wide={})
        up, down = self._left()
        again = any(f.id != federation.charter.frames[m][-1].id for m, f in lacking.items())
        spare, least = (
            (up - sizes.scores - sizes.final_scores) / (1 + again),
            sizes.least_signatures(asked),
        )
        request = protocol.Contribute(
            run=self._run,
            schema_=schema,
            plan=federation.plan,
            modalities=sorted(lacking),
            room=int(max(0, min(spare, sizes.signatures(asked)))),
        )
        if spare < least or down < 2 * len(request.pack()):
            raise RefusedError("its budget is too small for a visit")
        reply: protocol.Signatures = yield Ask(request, protocol.Signatures, request.room)
        held = {
            schema.classes[at]
            for each in reply.signatures.values()
            for at in each.classes
            if at < len(schema.classes)
        }
        if not (fits(schema, federation.plan, asked, reply) and held <= set(site.classes)):
            raise RefusedError("its signature does not fit the schema")
        sent = {}
        for name, frame in lacking.items():
            signature = reply.signatures.get(name)
            sent[frame.id] = Contribution(
                edition=federation.members[self.name].edition,
                classes=[schema.classes[at] for at in signature.classes] if signature else [],
                signature=signature,
                moments=reply.moments.get(name),
                scatter=reply.scatters.get(name),
            )
        federation.contribute(self.name, sent)
        self.news += [f"sent sums of {some(sorted(reply.scatters))}"] * bool(reply.scatters)

    def _serve(self, greeting: protocol.Greeting) -> Steps:
        federation, site, member = self._federation, self._site, self._federation.members[self.name]
        held, epoch = federation.frames(site.modalities), federation.charter.epoch
        schema = federation.schema(held)
        sizes = budget.Sizes(schema, federation.plan)
        tallies = [
            (f.id, federation.tallies[m].stamp, federation.tallies[m].members.get(self.name))
            for m, f in held.items()
        ]
        sums = _stamp(member.edition, schema.classes, tallies, epoch)
        if not sums == greeting.refitted == member.refitted:
            scores = yield Ask(self._refit(schema, held, sums), protocol.Scores, sizes.scores)
            federation.note(self.name, trials=scores.trials, refitted=sums)
        advice = federation.advice()
        whole = _stamp(sums, advice)
        count = len(federation.members)
        others = f"The federation has {count} site{'s' * (count > 1)}."
        if whole == greeting.finished == member.finished:
            self.notice = self.closing(
                "served", f"Nothing is new, and the model is current. {others}"
            )
            return
        request = protocol.Finish(run=self._run, base=1, committed=1, advice=advice, stamp=whole)
        final = yield Ask(request, protocol.FinalScores, sizes.final_scores)
        if not adds_up(schema, site, final):
            raise RefusedError("its final scores do not add up")
        federation.note(
            self.name,
            scores=final,
            scored_classes=schema.classes,
            finished=whole,
            epoch=epoch,
            rho=final.rho,
        )
        self.news.append(
            "has a new model"
            + f", at {percent(final.correct / max(site.n_test, 1))}" * bool(site.n_test)
        )
        self.notice = self.closing("served", f"The model is up to date. {others}")

    def _refit(self, schema: protocol.Schema, held: dict[str, Frame], stamp: str) -> Request:
        federation = self._federation
        sent = federation.archive.member(self.name).contributions
        request = protocol.Refit(
            run=self._run,
            setup=protocol.Sign(run=self._run, schema_=schema, plan=federation.plan),
            stamp=stamp,
            scales={},
            head_starts={},
            deliveries=[protocol.Delivery(part=name, snapshot={}) for name in held],
        )
        seats = {m: federation.tallies[m].seat(self.name, sent[f.id]) for m, f in held.items()}
        return request.but(pooled=portions(seats, self._left()[1] - len(request.pack())))


def _stamp(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
