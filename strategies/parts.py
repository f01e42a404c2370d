"""A part as a strategy sees it: who is in which group, and the means to move each one's weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedsift.common.records import Weights, misfit, sendable
from fedsift.errors import UserError
from fedsift.maths import codec
from fedsift.storage.checkpoint import GroupWeights, PartState


class Part:
    def __init__(self, name: str, state: PartState, bits: int) -> None:
        self.name = name
        self._state, self._bits = state, bits

    @property
    def members(self) -> dict[str, int]:
        """Each site's group."""
        return self._state.members

    @members.setter
    def members(self, members: dict[str, int]) -> None:
        self._state.members = members

    @property
    def memory(self) -> dict[Any, Any]:
        """A strategy's own numbers and arrays, in dicts and lists. The checkpoint holds them."""
        return self._state.memory

    @memory.setter
    def memory(self, memory: dict[Any, Any]) -> None:
        self._state.memory = memory

    def weights(self, group: int) -> Weights:
        """A copy of a group's weights."""
        weights = self._encoder(group, "weights").weights
        return {name: array.copy() for name, array in weights.items()}

    def move(self, group: int, difference: Weights) -> None:
        """Add `difference` to a group's weights. It needs their names and shapes.

        What the codec rounds away stays in `weights - published`, and goes into the next step.
        """
        encoder, bits = self._encoder(group, "move"), self._bits
        if cause := misfit(difference, encoder.weights) or _overflow(difference, encoder.weights):
            raise UserError(f"part.move for '{self.name}' refuses this step: {cause}.")
        published = encoder.published or encoder.weights
        encoder.weights = codec.add(encoder.weights, difference)
        encoder.version += 1
        if bits < 32:
            step = codec.encode(codec.subtract(encoder.weights, published), bits)
            encoder.published = codec.add(published, codec.decode(step, published, bits))
            kept = max(1, codec.size(published, 32) // len(step))
            encoder.steps = [*encoder.steps, step][-kept:]

    def send(self, group: int, arrays: Weights) -> None:
        """Have these arrays delivered to the group's sites, as `task.received`."""
        encoder = self._encoder(group, "send")
        try:
            arrays = sendable(arrays)
            for name, array in arrays.items():
                if not np.isfinite(array).all():
                    raise ValueError(f"{name!r} holds NaN or infinity")
        except ValueError as error:
            raise UserError(f"part.send for '{self.name}': {error}.") from None
        encoder.arrays = arrays
        encoder.arrays_version += 1

    def split_off(self, sites: list[str]) -> int:
        """Make these sites a new group, which starts from the first one's weights."""
        encoders = self._state.encoders
        encoders.append(encoders[self.members[sites[0]]].model_copy())
        self.members |= dict.fromkeys(sites, len(encoders) - 1)
        return len(encoders) - 1

    def _encoder(self, group: int, method: str) -> GroupWeights:
        if group not in range(len(self._state.encoders)):
            raise UserError(f"part.{method}: '{self.name}' has no group {group!r}.")
        return self._state.encoders[group]


def groups(members: Mapping[str, int]) -> list[list[str]]:
    """The sites of each group, all in order of name."""
    by_group: dict[int, list[str]] = {}
    for site in sorted(members):
        by_group.setdefault(members[site], []).append(site)
    return list(by_group.values())


def _overflow(difference: Weights, weights: Weights) -> str | None:
    for name, array in weights.items():
        if not (np.abs(np.add(array, difference[name], dtype="f8")) < np.finfo("f4").max).all():
            return f"{name!r} holds NaN, infinity or a number too large for float32"
    return None
