"""What a site's budget leaves for each step. Enrolment and the close are reserved first."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property

from fedsift import limits, protocol
from fedsift.maths import codec
from fedsift.models.designs import parts_of
from fedsift.storage.checkpoint import Checkpoint
from fedsift.values import Profile
from strategies.exchange.journal import Journal
from strategies.exchange.sizes import MANY, Sizes
from strategies.method import Method
from strategies.site.summaries import largest_moments

_STEP = {"run": "0" * 16, "round": MANY, "base": MANY, "committed": MANY}


class Budgets:
    def __init__(self, state: Checkpoint, method: Method, journal: Journal) -> None:
        self._state, self._journal = state, journal
        self.sizes = Sizes(state.schema_, method)
        self._step = _STEP | {"hyperparameters": method.tune([])}
        self._close = len(protocol.Close.model_validate(self._step).pack())
        self._describe = len(protocol.Describe(run=state.run, terms=state.terms).pack())

    def parts(self, site: Profile) -> list[str]:
        return parts_of(self._state.terms.training, self._state.schema_, site.modalities)

    def update(self, part: str) -> int:
        """The bytes of one coded update."""
        return codec.size(self._state.parts[part].encoders[0].weights, self._state.terms.plan.bits)

    def uploads(self, parts: Iterable[str]) -> int:
        """The size of a reply with these updates, apart from a recipe's own arrays."""
        return sum(self._uploads[part] for part in parts) or len(protocol.Uploads().pack())

    def collect(self, parts: Iterable[str]) -> int:
        """The size of a request for these updates."""
        fields = {"upload": list(parts), "room": limits.MESSAGE_BYTES}
        return len(protocol.Collect.model_validate(self._step | fields).pack())

    def least(self, site: Profile, snapshots: Mapping[str, int]) -> tuple[int, int]:
        """The budget, up and down, that covers what is spent, the enrolment and the close.

        `snapshots` has the size of each part's weights.
        """
        state, schema = self._state, self._state.schema_
        member = state.members.get(site.name)
        held = member.totals_held if member else 0
        enrol = protocol.Enrol.model_validate(
            self._step | {"schema_": schema, "sites": limits.SITES}
        )
        if state.terms.is_summed:  # otherwise a site that cannot afford them has a model without
            enrol.first, enrol.totals = held, state.sums.totals[held:]
        enrol.counted = list(range(len(state.sums.totals)))
        up, down = self.sizes.scores, 0
        if not state.terms.is_summed:
            parts = self.parts(site)
            sign = protocol.Sign(
                run=state.run, schema_=schema, modalities=list(site.modalities), room=MANY
            )
            enrol.scales = {
                name: largest_moments(schema.modalities[name].size) for name in site.modalities
            }
            enrol.deliveries = [
                protocol.Delivery(part=part, group=MANY, snapshot={})
                for part in parts * state.terms.training.candidates
            ]
            up += self.sizes.least_signatures(site)
            down += len(sign.pack()) + sum(snapshots[part] for part in parts)
        down += len(enrol.pack())

        spent_up, spent_down = self._journal.spent(site.name)
        reserved_up, reserved_down = self._reserve(site)
        return spent_up + up + reserved_up, spent_down + down + reserved_down

    def remaining(self, site: str) -> tuple[float, float]:
        """All that a member may still send and receive in the run."""
        budget = self._state.members[site].budget
        up, down = self._journal.spent(site)
        return _less(budget.up, up), _less(budget.down, down)

    def before_close(self, site: str) -> tuple[float, float]:
        """The same, with the close set aside."""
        up, down = self.remaining(site)
        if up == down == math.inf:
            return up, down
        reserved_up, reserved_down = self._reserve(self._state.members[site].profile)
        return up - reserved_up, down - reserved_down

    def in_round(self, site: str) -> tuple[float, float]:
        """The same, within the limits per round too."""
        budget = self._state.members[site].budget
        up, down = self.before_close(site)
        spent_up, spent_down = self._journal.spent_in_round(site)
        return (
            min(up, _less(budget.round_up, spent_up)),
            min(down, _less(budget.round_down, spent_down)),
        )

    def can_close(self, site: str) -> bool:
        up, down = self.remaining(site)
        return up >= self.sizes.closed and down >= self._close

    @cached_property
    def _uploads(self) -> dict[str, int]:
        return {
            part: len(protocol.Uploads(updates={part: bytes(self.update(part))}).pack())
            for part in self._state.parts
        }

    def _reserve(self, site: Profile) -> tuple[int, int]:
        """The close, with room to reconnect twice and to do it again after a crash.

        A site that has given its sums is not denied its model for the sake of that room.
        """
        if self._state.terms.privacy:
            return self.sizes.closed, self._close
        description = protocol.Description(profile=site.but(wide={}), spent=(2**40, 2**40))
        return 2 * (self.sizes.closed + len(description.pack())), 2 * (self._close + self._describe)


def room(limit: int | None, used: int) -> int:
    """What a limit leaves for one message."""
    return int(max(0, min(_less(limit, used), limits.MESSAGE_BYTES)))


def _less(limit: int | None, used: int) -> float:
    return math.inf if limit is None else limit - used
