"""Interventional Shapley values of modalities (Lundberg and Lee, arXiv:1705.07874).

    value[i] = sum over coalitions S without i of  (worth(S + i) - worth(S)) / (n * C(n - 1, |S|))

A coalition's worth is the mean prediction when the other modalities come from other samples.
"""

from collections.abc import Callable
from itertools import product
from math import comb

import numpy as np

from fedsift.common.records import Array

SAMPLES = 50
EXACT_UP_TO = 7
"""With more modalities, enumerating coalitions costs more than sampling orders does."""
ORDERS = 8


def shapley_values(
    predict: Callable[[Array], Array],
    inputs: Array,
    rng: np.random.Generator,
    additive: bool = False,
) -> Array:
    """(samples, modalities, classes) for `inputs` of shape (samples, modalities, ...).

    The samples are also the background: a modality outside the coalition takes each sample's
    value in turn. If `predict` is `additive`, and so sees only the sum over modalities, the time
    grows with their number and not with its square.
    """
    count, players = inputs.shape[:2]
    known: dict[tuple[bool, ...], Array] = {}

    def worth(coalition: tuple[bool, ...]) -> Array:
        if coalition not in known:
            if all(coalition) or not any(coalition):
                whole = predict(inputs)
                known[coalition] = whole if all(coalition) else 0 * whole + whole.mean(axis=0)
            else:
                inside = np.reshape(coalition, (players,) + (1,) * (inputs.ndim - 2))
                mixed = np.where(inside, inputs[:, None], inputs[None])
                pairs = predict(mixed.reshape(-1, *inputs.shape[1:])).reshape(count, count, -1)
                # Sample i on background j is also sample j on background i for the others.
                known[coalition] = pairs.mean(axis=1)
                known[tuple(not member for member in coalition)] = pairs.mean(axis=0)
        return known[coalition]

    values = np.zeros((count, players, worth((True,) * players).shape[1]))
    if players <= EXACT_UP_TO:
        for coalition in product((False, True), repeat=players):
            for player in (p for p in range(players) if not coalition[p]):
                joined = (*coalition[:player], True, *coalition[player + 1 :])
                share = 1 / (players * comb(players - 1, sum(coalition)))
                values[:, player] += share * (worth(joined) - worth(coalition))
        return values
    for _ in range(ORDERS):
        drawn = rng.permutation(players)
        if additive:
            values[:, drawn] += _along(predict, inputs[:, drawn]) / (2 * ORDERS)
            continue
        for order in (drawn, drawn[::-1]):
            members = [False] * players
            for player in order:
                before = worth(tuple(members))
                members[player] = True
                values[:, player] += (worth(tuple(members)) - before) / (2 * ORDERS)
    return values


def _along(predict: Callable[[Array], Array], inputs: Array) -> Array:
    """Each modality's gains when they join in this order and in its reverse, added up."""
    count, players = inputs.shape[:2]
    inside = np.concatenate([0 * inputs[:, :1], inputs.cumsum(axis=1)], axis=1)
    forwards, backwards = [], []
    for joined in range(players + 1):
        mixed = inside[:, None, joined] + (inside[:, -1] - inside[:, joined])[None]
        pairs = predict(mixed.reshape(-1, 1, *inputs.shape[2:])).reshape(count, count, -1)
        forwards.append(pairs.mean(axis=1))
        backwards.append(pairs.mean(axis=0))
    return np.diff(np.stack(forwards, axis=1) - np.stack(backwards, axis=1), axis=1)


def impact(
    predict: Callable[[Array], Array],
    inputs: Array,
    rng: np.random.Generator,
    additive: bool = False,
) -> Array:
    """For each modality, its absolute values summed over classes and averaged over samples."""
    return np.abs(shapley_values(predict, inputs, rng, additive)).sum(axis=2).mean(axis=0)
