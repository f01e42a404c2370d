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
"""How many samples a site explains. The cost grows with their square."""
EXACT_UP_TO = 7
"""With more modalities, enumerating coalitions costs more than sampling orders does."""
ORDERS = 8


def shapley_values(
    predict: Callable[[Array], Array],
    inputs: Array,
    rng: np.random.Generator,
    additive: bool = False,
) -> Array:
    """Shapley values, (samples, modalities, classes), for `inputs` of (samples, modalities, ...).

    The samples are also the background: a modality outside the coalition takes each sample's
    value in turn. If `predict` is `additive`, and so sees only the sum over modalities, the time
    grows with their number and not with its square.
    """
    samples, players = inputs.shape[:2]
    predictions = predict(inputs)
    worths = {
        (False,) * players: np.broadcast_to(predictions.mean(axis=0), predictions.shape),
        (True,) * players: predictions,
    }

    def worth(coalition: tuple[bool, ...]) -> Array:
        if coalition not in worths:
            is_member = np.reshape(coalition, (players,) + (1,) * (inputs.ndim - 2))
            mixed = np.where(is_member, inputs[:, None], inputs[None])
            pairs = predict(mixed.reshape(-1, *inputs.shape[1:])).reshape(samples, samples, -1)
            # Sample i on background j is also sample j on background i for the complement.
            complement = tuple(not member for member in coalition)
            worths[coalition] = pairs.mean(axis=1)
            worths[complement] = pairs.mean(axis=0)
        return worths[coalition]

    values = np.zeros((samples, players, predictions.shape[1]))
    if players <= EXACT_UP_TO:
        for coalition in product((False, True), repeat=players):
            for player in range(players):
                if not coalition[player]:
                    joined = (*coalition[:player], True, *coalition[player + 1 :])
                    weight = 1 / (players * comb(players - 1, sum(coalition)))
                    values[:, player] += weight * (worth(joined) - worth(coalition))
        return values
    for _ in range(ORDERS):
        permutation = rng.permutation(players)
        if additive:
            gains = _additive_gains(predict, inputs[:, permutation])
            values[:, permutation] += gains / (2 * ORDERS)
            continue
        for order in (permutation, permutation[::-1]):
            members = [False] * players
            for player in order:
                before = worth(tuple(members))
                members[player] = True
                values[:, player] += (worth(tuple(members)) - before) / (2 * ORDERS)
    return values


def _additive_gains(predict: Callable[[Array], Array], inputs: Array) -> Array:
    """Each modality's marginal gains when they join in this order and in its reverse, added up."""
    samples, players = inputs.shape[:2]
    prefix_sums = np.concatenate([np.zeros_like(inputs[:, :1]), inputs.cumsum(axis=1)], axis=1)
    forwards, backwards = [], []
    for joined in range(players + 1):
        inside = prefix_sums[:, joined]
        outside = prefix_sums[:, -1] - inside
        mixed = inside[:, None] + outside[None]
        pairs = predict(mixed.reshape(-1, 1, *inputs.shape[2:])).reshape(samples, samples, -1)
        forwards.append(pairs.mean(axis=1))
        backwards.append(pairs.mean(axis=0))
    return np.diff(np.stack(forwards, axis=1) - np.stack(backwards, axis=1), axis=1)


def impact(
    predict: Callable[[Array], Array],
    inputs: Array,
    rng: np.random.Generator,
    additive: bool = False,
) -> Array:
    """Each modality's absolute Shapley values, summed over classes and averaged over samples."""
    return np.abs(shapley_values(predict, inputs, rng, additive)).sum(axis=2).mean(axis=0)
