"""Each kind of fusion as a graph, from every branch's logits to the answers."""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import numpy as np

from fedsift.common.records import Array
from fedsift.export.to_onnx import layers
from fedsift.export.to_onnx.graph import FLOAT, Value
from fedsift.models.fusion import ENCODER, Blend, Forest, Linear
from fedsift.models.stack import Hazard, Interval


class Evidence(NamedTuple):
    """What one branch says."""

    logits: list[Value]
    """The encoder's, and then each other expert's."""
    present: Value


def probabilities(fusion: Blend | Linear | Forest, branches: list[Evidence]) -> Value:
    count = total(branch.present for branch in branches).op("Max", 1.0)
    # For each branch and expert, its logits times its share in the mean over the branches.
    terms = [[logits * (present / count) for logits in experts] for experts, present in branches]
    if isinstance(fusion, Forest):
        return _forest(fusion, branches, total(experts[ENCODER] for experts in terms))
    fused = _linear(fusion, terms) if isinstance(fusion, Linear) else _blend(fusion, terms)
    known = fused.op("Sigmoid" if fusion.multi_label else "Softmax")
    if isinstance(fusion, Blend) and fusion.unknown is not None:
        return known * (1 - fusion.unknown.sum()) + fusion.unknown
    return known


def estimates(fusion: Interval | Hazard, branches: list[Evidence]) -> list[Value]:
    """A risk; or a prediction, and the ends of its interval."""
    count = total(branch.present for branch in branches)
    has_all = count > len(branches) - 0.5
    scores = count.graph.joined([total(logits) * present for logits, present in branches])
    mean = scores.reduced("Sum") / count.op("Max", 1.0)
    score = has_all.op("Where", scores @ fusion.weights[:, None], mean) + fusion.bias
    if isinstance(fusion, Hazard):
        return [score]
    spread = (score * fusion.growth + 1.0).op("Max", fusion.least_spread)
    spread *= has_all.op("Where", 1.0, fusion.widening)
    ends = (score + spread * reach for reach in (0.0, -fusion.below, fusion.above))
    return [end * fusion.deviation + fusion.mean for end in ends]


def total(values: Iterable[Value]) -> Value:
    return reduce(Value.__add__, values)


def _linear(fusion: Linear, terms: list[list[Value]]) -> Value:
    weights = fusion.labels.centred(fusion.weights.swapaxes(1, 2)).swapaxes(1, 2)
    products = (experts[ENCODER] @ matrix for experts, matrix in zip(terms, weights, strict=True))
    return total(products) + fusion.bias


def _blend(fusion: Blend, terms: list[list[Value]]) -> Value:
    def weighted(weights: Array) -> Value:
        return total(
            terms[branch][expert] * float(weight)
            for (branch, expert), weight in np.ndenumerate(weights)
        )

    shared = weighted(fusion.weights) + fusion.offsets
    moved = shared + weighted(fusion.local_weights)
    if fusion.keeps_share:
        seen = np.flatnonzero(fusion.seen)
        before = shared.columns(seen).reduced("LogSumExp")
        after = moved.columns(seen).reduced("LogSumExp")
        moved += before - after
    return shared.graph.op("Where", fusion.seen, moved, shared) / fusion.temperature


def _forest(fusion: Forest, branches: list[Evidence], together: Value) -> Value:
    votes = []
    for branch in branches:
        logits = (branch.present > 0.0).op("Where", branch.logits[ENCODER], together)
        vote = logits > 0.0 if fusion.multi_label else logits.op("ArgMax", axis=1)
        votes.append(vote.to(FLOAT))
    return layers.apply([fusion.trees], together.graph.joined(votes))
