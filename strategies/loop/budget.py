"""How large messages can be, and what a site's budget leaves for them.

Each size is measured, by packing the largest record that the schema allows. The sizes reserve
enrolment and the close before any round is played, and past them a reply is refused unread.
"""

import math
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from fedsift import limits, protocol
from fedsift.common.records import Array, Record
from fedsift.maths import codec, metrics
from fedsift.models.encoders import parts_of
from fedsift.protocol import Describe, Description
from fedsift.schema.agreement import signature_width
from fedsift.values import Factor, HeadStart, Moments, Plan, Schema, Shape
from strategies.loop.journal import Journal
from strategies.loop.state import Member, State

_MANY = limits.SAMPLES
_BID = protocol.RawBid(samples=_MANY, loss=1, impact=1, drift=1, candidate=_MANY)
_STEP = {"run": "0" * 16, "round": _MANY, "base": _MANY, "committed": _MANY}
_ADVICE = {f"setting {number}": 1.0 for number in range(7)}


class Sizes:
    """Of the replies whose size follows from the schema and the plan alone."""

    def __init__(self, schema: Schema, plan: Plan) -> None:
        self._schema, self._plan = schema, plan
        self._classes, self._sums = len(schema.classes), plan.signature == "sums"
        self.scores = _size(protocol.Scores(correct=_MANY, trials=self._trials(96)))

    def signatures(self, site: Description) -> int:
        return self._signatures(site, self._shapes(site), whole=True)

    def least_signatures(self, site: Description) -> int:
        """Sums can be cut down to one modality's, without the directions of its scatter."""
        if not self._sums:
            return self.signatures(site)
        return max(self._signatures(site, {m: s}, False) for m, s in self._shapes(site).items())

    def _signatures(self, site: Description, shapes: dict[str, Shape], whole: bool) -> int:
        plan, signatures = self._plan, {}
        rows = {"none": 0, "mean": 1, "subspace": plan.subspace_rank}
        count = rows.get(plan.signature, len(site.classes))
        for name, shape in shapes.items() if count else ():
            signatures[name] = protocol.Signature(
                vectors=np.zeros((count, signature_width(shape, plan)), "f4"),
                classes=list(range(self._classes, self._classes + count)),
                counts=[_MANY] * count,
            )
        scatters = {
            m: Factor.blank(s.size, s.size * whole) for m, s in shapes.items() if self._sums
        }
        moments = _moments(shapes)
        return _size(protocol.Signatures(signatures=signatures, moments=moments, scatters=scatters))

    @cached_property
    def final_scores(self) -> int:
        none = np.zeros((0, self._classes), bool)
        counts = dict.fromkeys(protocol.FinalScores.model_fields, _MANY)
        arrays = {
            "trials": None,
            "confusion": self._schema.labelling.confusion(none, none),
            "histograms": metrics.histograms(none, none),
        }
        return _size(protocol.FinalScores.model_validate(counts | arrays))

    def _shapes(self, site: Description) -> dict[str, Shape]:
        return {name: self._schema.modalities[name] for name in site.modalities}

    def _trials(self, most: int) -> Array | None:
        return np.zeros(most, "f4") if self._sums else None


class Budgets(Sizes):
    def __init__(self, state: State, journal: Journal, describe: Describe) -> None:
        super().__init__(state.schema_, state.plan)
        self._state, self._journal, self._describe = state, journal, len(describe.pack())
        bare = protocol.Close.model_validate(_STEP)
        self._close = _size(bare.but(advice=_ADVICE if self._sums else {}))
        self.advice = self._close - _size(bare)

    def bids(self, site: Description) -> int:
        parts = parts_of(self._state.plan, self._state.schema_, site.modalities)
        bids = dict.fromkeys(parts, _BID)
        return _size(protocol.Bids(correct=_MANY, trials=self._trials(16), bids=bids))

    def uploads(self, parts: Iterable[str]) -> int:
        """Apart from a recipe's own arrays, for which each request names the room."""
        return sum(self._uploads[part] for part in parts) or _size(protocol.Uploads())

    def update(self, part: str) -> int:
        return codec.size(self._state.parts[part].encoders[0].weights, self._state.plan.bits)

    def collect(self, parts: Iterable[str]) -> int:
        fields = {"upload": list(parts), "room": limits.MESSAGE_BYTES}
        return _size(protocol.Collect.model_validate(_STEP | fields)) + self.advice

    def least(self, site: Description, snapshots: dict[str, int], signed: int) -> tuple[int, int]:
        """The budget, up and down, that covers what is spent, the enrolment and the close.

        `signed` bounds how many class means the federation has, and so a head start's rank.
        """
        state, plan = self._state, self._state.plan
        parts = parts_of(plan, state.schema_, site.modalities)
        starts = {m: self._head_start(s, signed) for m, s in site.modalities.items()}
        enrolment = {
            "scales": _moments(self._shapes(site)),
            "head_starts": starts if plan.head_start and not self._sums else {},
            "deliveries": [
                protocol.Delivery(part=part, group=_MANY, snapshot={})
                for part in parts * plan.candidates
            ],
        }
        down = _size(protocol.Sign(run=state.run, schema_=state.schema_, plan=plan, room=_MANY))
        down += _size(protocol.Enrol.model_validate(_STEP | enrolment)) + self.advice
        down += sum(snapshots[part] for part in parts)
        spent, reserve = self._spent(site.name), self._reserve(site)
        up = self.least_signatures(site) + self.scores
        return spent[0] + up + reserve[0], spent[1] + down + reserve[1]

    def enrolment_room(self, name: str, member: Member) -> float:
        """What a site may receive at enrolment, with the close set aside."""
        if member.budget.down is None:
            return math.inf
        return member.budget.down - self._spent(name)[1] - self._reserve(member.description)[1]

    def left(self, name: str, member: Member, closing: bool = False) -> tuple[float, float]:
        """What a site may still send and receive now, with the close set aside until it comes."""
        budget, (up, down) = member.budget, self._spent(name)
        if closing:
            return _less(budget.up, up), _less(budget.down, down)
        round_up, round_down = self._journal.this_round(name)
        reserve = (
            (0, 0)
            if (budget.up, budget.down) == (None, None)
            else self._reserve(member.description)
        )
        return (
            min(_less(budget.up, up + reserve[0]), _less(budget.round_up, round_up)),
            min(_less(budget.down, down + reserve[1]), _less(budget.round_down, round_down)),
        )

    def can_close(self, name: str, member: Member) -> bool:
        up, down = self.left(name, member, closing=True)
        return up >= self.final_scores and down >= self._close

    @cached_property
    def _uploads(self) -> dict[str, int]:
        blobs = {part: bytes(self.update(part)) for part in self._state.parts}
        return {part: _size(protocol.Uploads(updates={part: blob})) for part, blob in blobs.items()}

    def _head_start(self, shape: Shape, signed: int) -> HeadStart:
        rank = min(HeadStart.MOST_RANK, shape.width, signed)
        return HeadStart(
            means=np.zeros((self._classes, shape.width), "f2"),
            support=np.zeros(self._classes, "f4"),
            spread=np.zeros((rank, shape.width), "i1"),
            scales=np.zeros(rank, "f4"),
            rest=1,
            individuality=1,
        )

    def _reserve(self, site: Description) -> tuple[int, int]:
        """The close, with room to reconnect twice and to do it again after a crash."""
        description = len(site.but(spent=(2**40, 2**40), wide={}).pack())
        return 2 * (self.final_scores + description), 2 * (self._close + self._describe)

    def _spent(self, name: str) -> tuple[int, int]:
        traffic = self._journal.traffic[name]
        return traffic.up + traffic.unbooked[0], traffic.down + traffic.unbooked[1]


def room(limit: int | None, used: int) -> int:
    return int(max(0, min(_less(limit, used), limits.MESSAGE_BYTES)))


def _less(limit: int | None, used: int) -> float:
    return math.inf if limit is None else limit - used


def _moments(shapes: dict[str, Shape]) -> dict[str, Moments]:
    zeros = {name: np.zeros(shape.size, "f4") for name, shape in shapes.items()}
    return {name: Moments(count=2**48, mean=z, variance=z) for name, z in zeros.items()}


def _size(record: Record) -> int:
    return len(record.pack())
