"""How large messages can be, and what a site's budget leaves for them.

The sizes are upper bounds worked out from the schema. They reserve enrolment and the close before
any round is played, and they are the limits past which a reply is refused unread.
"""

import math
from collections.abc import Iterable

from fedsift import codec, limits, metrics
from fedsift.models.encoders import parts_of
from fedsift.protocol import Describe, Description, Sign
from fedsift.schema import signature_width
from strategies.loop.journal import Journal
from strategies.loop.state import Member, State
from strategies.maths.head_start import RANK

STEP = 100
"""A step with no deliveries, or the few numbers of a score."""


class Budgets:
    def __init__(self, state: State, journal: Journal, describe: Describe) -> None:
        self._state, self._journal, self._describe = state, journal, len(describe.pack())
        self._classes = len(state.schema_.classes)

    def signatures(self, site: Description) -> int:
        plan = self._state.plan
        rows = {"none": 0, "classes": len(site.classes), "mean": 1, "subspace": plan.subspace_rank}
        return STEP + sum(
            rows[plan.signature] * (4 * signature_width(shape, plan) + 10)
            + 8 * shape.width
            + 2 * _named(name, 60)
            for name, shape in site.modalities.items()
        )

    def bids(self, site: Description) -> int:
        parts = parts_of(self._state.plan, self._state.schema_, site.modalities)
        return 40 + sum(_named(part, 65) for part in parts)

    def uploads(self, parts: Iterable[str]) -> int:
        return 16 + sum(_named(part, 8) + self.update(part) for part in parts)

    def update(self, part: str) -> int:
        return codec.size(self._state.parts[part].encoders[0].weights, self._state.plan.bits)

    def final_scores(self) -> int:
        confusion = 4 if self._state.schema_.multi_label else self._classes
        return 2 * STEP + 4 * self._classes * (confusion + 2 * metrics.BINS)

    def collect(self, parts: Iterable[str]) -> int:
        return STEP + sum(_named(part, 0) for part in parts)

    def least(self, site: Description, snapshots: dict[str, int], signed: int) -> tuple[int, int]:
        """The budget, up and down, that covers what is spent, the enrolment and the close.

        `signed` bounds how many class means the federation has, and so a head start's rank.
        """
        state = self._state
        sign = Sign(run=state.run, schema_=state.schema_, plan=state.plan)
        down = len(sign.pack()) + STEP
        for name, shape in site.modalities.items():
            down += 8 * shape.width + _named(name, 60)
            if state.plan.head_start:
                rank = min(RANK, shape.width, signed)
                down += self._classes * (2 * shape.width + 4) + rank * (shape.width + 4)
                down += _named(name, 140)
        parts = parts_of(state.plan, state.schema_, site.modalities)
        down += sum(snapshots[part] + state.plan.candidates * _named(part, 40) for part in parts)
        spent, reserve = self._spent(site.name), self._reserve(site)
        return spent[0] + self.signatures(site) + STEP + reserve[0], spent[1] + down + reserve[1]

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
        return up >= self.final_scores() and down >= STEP

    def _reserve(self, site: Description) -> tuple[int, int]:
        """The close, with room to reconnect twice and to do it again after a crash."""
        description = len(site.but(spent=(2**40, 2**40)).pack())
        return 2 * (self.final_scores() + description), 2 * (STEP + self._describe)

    def _spent(self, name: str) -> tuple[int, int]:
        traffic = self._journal.traffic[name]
        return traffic.up + traffic.unbooked[0], traffic.down + traffic.unbooked[1]


def room(limit: int | None, used: int) -> int:
    return int(max(0, min(_less(limit, used), limits.MESSAGE_BYTES)))


def _less(limit: int | None, used: int) -> float:
    return math.inf if limit is None else limit - used


def _named(name: str, overhead: int) -> int:
    return len(name.encode()) + 3 + overhead
