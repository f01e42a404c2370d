"""Each kind of fusion as a graph, from every encoder's and expert's logits to probabilities."""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import numpy as np

from fedsift.export.experts import votes
from fedsift.export.graph import FLOAT, Value
from fedsift.maths.labelling import Labelling
from fedsift.models.fusion import ENCODER, HEAD_START, OWN, Forest, Linear
from fedsift.models.model import Fusion
from fedsift.models.sift import Blend


class Evidence(NamedTuple):
    """Of one encoder."""

    logits: list[Value]
    """Its own, and then its experts', if it has any."""
    present: Value


def probabilities(fusion: Fusion, evidence: list[Evidence]) -> Value:
    labels, count = fusion.labels, _total(each.present for each in evidence).op("Max", 1.0)
    shares = [each.present / count for each in evidence]

    def term(at: int, expert: int) -> Value:
        return evidence[at].logits[expert] * shares[at]

    every = range(len(evidence))
    if isinstance(fusion, Forest):
        return _forest(fusion, evidence, _total(term(at, ENCODER) for at in every))
    if isinstance(fusion, Linear):
        weights = labels.centred(fusion.weights.swapaxes(1, 2)).swapaxes(1, 2)
        return _link(_total(term(at, ENCODER) @ weights[at] for at in every) + fusion.bias, labels)

    encoders, starts, own = (
        _total(term(at, expert) * float(fusion.weights[at, expert]) for at in every)
        for expert in (ENCODER, HEAD_START, OWN)
    )
    shared, seen = encoders + starts + fusion.prior, fusion.seen
    moved = shared + (
        own if isinstance(fusion, Blend) else (own - encoders - starts) * fusion.own_share
    )
    if labels.exclusive and 0 < seen.sum() < len(seen):  # the seen classes keep their joint share
        before, after = (
            e.columns(np.flatnonzero(seen)).reduced("LogSumExp") for e in (shared, moved)
        )
        moved += before - after
    logits = shared.graph.op("Where", seen, moved, shared)
    return _link(logits / fusion.temperature if isinstance(fusion, Blend) else logits, labels)


def _forest(fusion: Forest, evidence: list[Evidence], together: Value) -> Value:
    each = [(one.present > 0.0).op("Where", one.logits[ENCODER], together) for one in evidence]
    cast = [
        (e.op("ArgMax", axis=1) if fusion.labels.exclusive else e > 0.0).to(FLOAT) for e in each
    ]
    return votes(fusion, together.graph.joined(cast))


def _link(logits: Value, labels: Labelling) -> Value:
    return logits.op("Softmax" if labels.exclusive else "Sigmoid")


def _total(values: Iterable[Value]) -> Value:
    return reduce(Value.__add__, values)
