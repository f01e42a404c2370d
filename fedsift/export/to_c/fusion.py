"""Each kind of fusion as C statements, from every branch's logits to `probabilities`.

They may use `present`, with a 1 for each branch that the sample has, its sum `count`, and `score`.
"""

from typing import NamedTuple, assert_never

import numpy as np

from fedsift.common.records import Array
from fedsift.export.to_c import layers
from fedsift.export.to_c.packing import Packed
from fedsift.export.to_c.source import Source, literal
from fedsift.models.fusion import ENCODER, Blend, Forest, Linear
from fedsift.models.model import Fusion
from fedsift.models.stack import Alarm, Hazard, Interval, Stack

OUT = "probabilities"


class Evidence(NamedTuple):
    """The shape of the buffer `logits`. It has zeros for a branch that the sample lacks."""

    branches: int
    experts: int
    width: int

    @property
    def size(self) -> int:
        return self.branches * self.experts * self.width

    def at(self, branch: int, expert: int) -> str:
        return f"logits + {(branch * self.experts + expert) * self.width}"


def fuse(source: Source, fusion: Fusion, evidence: Evidence) -> None:
    match fusion:
        case Blend():
            _blend(source, fusion, evidence)
        case Linear():
            _linear(source, fusion, evidence)
        case Forest():
            _forest(source, fusion, evidence)
        case Interval():
            _interval(source, fusion, evidence)
        case Hazard():
            source.say(f"{OUT}[0] = {_stacked(source, fusion, evidence)};")
        case Alarm():
            source.say(f"{OUT}[0] = score;")
        case _:
            assert_never(fusion)


def _mean(source: Source, evidence: Evidence, weights: Array, out: str) -> None:
    """The weighted sum of the experts, averaged over the branches that the sample has."""
    source.call("fill", out, evidence.width, 0.0)
    for (branch, expert), weight in np.ndenumerate(weights):
        if weight:
            source.call("add_scaled", evidence.at(branch, expert), out, evidence.width, weight)
    source.call("scale_by", out, evidence.width, "1 / larger(count, 1)")


def _blend(source: Source, fusion: Blend, evidence: Evidence) -> None:
    width, moves = evidence.width, source.buffer("work_a", evidence.width)
    _mean(source, evidence, fusion.weights, OUT)
    source.call("add", OUT, OUT, width, source.array(np.zeros(width) + fusion.offsets))
    _mean(source, evidence, fusion.local_weights, moves)
    source.call("move_seen", OUT, moves, width, source.array(fusion.seen, "u1"), fusion.keeps_share)
    source.call("scale_by", OUT, width, 1 / fusion.temperature)
    source.call("to_probabilities", OUT, OUT, width, fusion.multi_label)
    if fusion.unknown is not None:
        source.call("scale_by", OUT, width, 1 - fusion.unknown.sum())
        source.call("add", OUT, OUT, width, source.array(fusion.unknown))


def _linear(source: Source, fusion: Linear, evidence: Evidence) -> None:
    width, product = evidence.width, source.buffer("work_a", evidence.width)
    weights = fusion.labels.centred(fusion.weights.swapaxes(1, 2)).swapaxes(1, 2)
    source.call("fill", OUT, width, 0.0)
    for branch, matrix in enumerate(weights):
        packed = source.matrix(Packed.of(matrix, 16))
        source.call("multiply", evidence.at(branch, ENCODER), product, packed)
        source.call("add_scaled", product, OUT, width, "1 / larger(count, 1)")
    source.call("add", OUT, OUT, width, source.array(fusion.bias))
    source.call("to_probabilities", OUT, OUT, width, fusion.multi_label)


def _forest(source: Source, fusion: Forest, evidence: Evidence) -> None:
    each = evidence.width if fusion.multi_label else 1
    together = source.buffer("work_a", evidence.width)
    votes = source.buffer("work_b", evidence.branches * each)
    _mean(source, evidence, np.ones((evidence.branches, 1)), together)
    for branch in range(evidence.branches):
        logits = f"present[{branch}] != 0 ? {evidence.at(branch, ENCODER)} : {together}"
        source.call(
            "vote", logits, f"{votes} + {branch * each}", evidence.width, fusion.multi_label
        )
    source.call("tree_votes", votes, OUT, layers.trees(source, fusion.trees))


def _stacked(source: Source, fusion: Stack, evidence: Evidence) -> str:
    """The expression for the score."""
    total, mean = source.buffer("work_a", 1), source.buffer("work_b", 1)
    ones = np.ones((evidence.branches, evidence.experts))
    _mean(source, evidence, ones * fusion.weights[:, None] * evidence.branches, total)
    _mean(source, evidence, ones, mean)
    return f"(count == {evidence.branches} ? {total}[0] : {mean}[0]) + {literal(fusion.bias)}"


def _interval(source: Source, fusion: Interval, evidence: Evidence) -> None:
    source.say(f"float middle = {_stacked(source, fusion, evidence)};")
    growth, least = literal(fusion.growth), literal(fusion.least_spread)
    source.say(f"float spread = larger(1 + {growth} * middle, {least});")
    source.say(f"if (count < {evidence.branches}) spread *= {literal(fusion.widening)};")
    mean, deviation = literal(fusion.mean), literal(fusion.deviation)
    for index, reach in enumerate((0.0, -fusion.below, fusion.above)):
        source.say(f"{OUT}[{index}] = {mean} + {deviation} * (middle + {literal(reach)} * spread);")
