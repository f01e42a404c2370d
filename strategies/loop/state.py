"""All that the coordinator knows, as one value. The checkpoint is this value on disk."""

import numpy as np

from fedsift.common.records import Finite, Memory, Record, Weights, misfit, sendable
from fedsift.errors import UserError
from fedsift.maths import codec
from fedsift.protocol import Delivery, Description, Peer, Signature
from fedsift.values import Budget, Factor, HeadStart, Moments, Plan, Schema, Total


class GroupWeights(Record):
    """One group's weights for one part, and the history that brings a site up to date."""

    weights: dict[str, Finite]
    version: int = 0
    published: dict[str, Finite] | None = None
    """What sites hold, where rounding makes it differ from `weights`."""
    steps: list[bytes] = []
    """The latest coded differences, as many as are together smaller than a snapshot."""
    arrays: dict[str, Finite] = {}
    arrays_version: int = 0
    """The strategy's own arrays for the group's sites, and how often it has set them."""

    def move(self, difference: Weights, bits: int) -> None:
        """What one step rounds away stays in `weights - published`, and goes into the next."""
        held = self.published or self.weights
        self.weights = codec.add(self.weights, difference)
        self.version += 1
        if bits < 32:
            step = codec.encode(codec.subtract(self.weights, held), bits)
            self.published = codec.add(held, codec.decode(step, held, bits))
            self.steps = [*self.steps, step][-max(1, codec.size(held, 32) // len(step)) :]

    def delivery(self, part: str, group: int, held: int | None) -> Delivery | None:
        """What a site that holds version `held` is missing."""
        if held == self.version:
            return None
        if held is not None and self.version - held <= len(self.steps):
            return Delivery(part=part, group=group, steps=self.steps[held - self.version :])
        snapshot = self.published or self.weights
        blank = not self.version and not any(array.any() for array in snapshot.values())
        return Delivery(part=part, group=group, snapshot={} if blank else snapshot)


class Part(Record):
    """A modality's encoder across the federation: who is in which group, and each one's weights."""

    name: str
    bits: int
    members: dict[str, int]
    encoders: list[GroupWeights]
    head_starts: list[HeadStart] = []
    memory: Memory = {}
    """A strategy's own numbers and arrays, in dicts and lists. The checkpoint holds them."""

    def move(self, group: int, difference: Weights) -> None:
        """Add `difference` to a group's weights. It needs their names and shapes."""
        held = self._group(group, "move")
        if cause := misfit(difference, held.weights) or _overflow(difference, held.weights):
            raise UserError(f"part.move for '{self.name}' refuses this step: {cause}.")
        held.move(difference, self.bits)

    def weights(self, group: int) -> Weights:
        """A copy of a group's weights."""
        return {name: a.copy() for name, a in self._group(group, "weights").weights.items()}

    def send(self, group: int, arrays: Weights) -> None:
        """Have these arrays delivered to the group's sites, as `task.received`."""
        held = self._group(group, "send")
        try:
            arrays = sendable(arrays)
            if spoiled := [name for name, a in arrays.items() if not np.isfinite(a).all()]:
                raise ValueError(f"{spoiled[0]!r} holds NaN or infinity")
        except ValueError as error:
            raise UserError(f"part.send for '{self.name}': {error}.") from None
        held.arrays, held.arrays_version = arrays, held.arrays_version + 1

    def split_off(self, sites: list[str]) -> int:
        """Make these sites a new group, which starts from the first one's weights."""
        parent = self.encoders[self.members[sites[0]]]
        self.encoders.append(parent.model_copy())
        self.members |= dict.fromkeys(sites, len(self.encoders) - 1)
        return len(self.encoders) - 1

    def parcel_of(self, site: str) -> tuple[int, int] | None:
        """The group and version of the arrays that a site should hold, if any were sent."""
        version = self.encoders[self.members[site]].arrays_version
        return (self.members[site], version) if version else None

    def groups(self) -> list[list[str]]:
        found: dict[int, list[str]] = {}
        for site in sorted(self.members):
            found.setdefault(self.members[site], []).append(site)
        return list(found.values())

    def _group(self, group: int, method: str) -> GroupWeights:
        if group not in range(len(self.encoders)):
            raise UserError(f"part.{method}: '{self.name}' has no group {group!r}.")
        return self.encoders[group]


def _overflow(difference: Weights, weights: Weights) -> str | None:
    for name, array in weights.items():
        if not (np.abs(np.add(array, difference[name], dtype="f8")) < np.finfo("f4").max).all():
            return f"{name!r} holds NaN, infinity or a number too large for float32"
    return None


class Member(Record):
    description: Description
    budget: Budget
    signatures: dict[str, Signature] = {}
    moments: dict[str, Moments] = {}
    scatters: dict[str, Factor] = {}
    """With `signatures`, the site's contribution."""
    notes: list[str] = []
    """What the strategy wants people to know about the site."""
    generation: int = 0
    """The site's steps that the coordinator has seen answered. Zero: it must be enrolled."""
    committed: int = 0
    held: dict[str, dict[str, int]] = {}
    """For each part, the version that the site holds of each group's encoder."""
    parcels: dict[str, tuple[int, int]] = {}
    """For each part, the group and version of the strategy's arrays that the site holds."""
    last_used: dict[str, int] = {}
    correct: int = 0


class Traffic(Record):
    up: int = 0
    down: int = 0
    unbooked: tuple[int, int] = (0, 0)
    """Bytes of undone rounds and reconnections. Budgets count them; the summary does not."""


class OpenSum(Record):
    """A secure sum under way. Each field is filled by one exchange."""

    peers: list[Peer] = []
    threshold: int = 0
    envelopes: dict[str, list[bytes]] = {}
    masked: bytes = b""
    survivors: list[str] = []
    signatures: list[tuple[int, bytes]] = []


class Summing(Record):
    """Where a run with a secure sum or with noise stands. It has no rounds."""

    sites: int
    totals: list[Total] = []
    counted: list[list[str]] = []
    """The sites in each total."""
    held: dict[str, int] = {}
    """How many of the totals each site has."""
    served: list[str] = []
    current: OpenSum = OpenSum()


class State(Record):
    run: str
    config: dict[str, bool | int | float | str]
    schema_: Schema
    plan: Plan
    rules: int = 0
    """By which its sites read their files."""
    round: int = 0
    scales: dict[str, Moments] = {}
    members: dict[str, Member] = {}
    parts: dict[str, Part] = {}
    memory: Memory = {}
    advice: dict[str, float] = {}
    settled: bool = False
    """The strategy has found that more rounds would not help."""
    traffic: dict[str, Traffic] = {}
    journal: dict[str, int] = {}
    """How many bytes of each journal file belong to committed rounds."""
    ledger: list[tuple[str, str, str, int, int]] = []
    """Rows that are in no file yet."""
    summing: Summing | None = None
