"""Interventional Shapley values of modalities."""

from collections.abc import Callable
from itertools import product
from math import comb

import numpy as np

from fedsift.records import Array

SAMPLES = 50
EXACT_UP_TO = 7
"""With more modalities, enumerating coalitions costs more than sampling orders does."""
ORDERS = 8


def shapley_values(
    predict: Callable[[Array], Array], inputs: Array, rng: np.random.Generator
) -> Array:
    """(samples, modalities, classes) for `inputs` of shape (samples, modalities, ...).

    The samples are also the background: a modality outside the coalition takes each sample's
    value in turn.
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
        for order in (drawn, drawn[::-1]):
            members = [False] * players
            for player in order:
                before = worth(tuple(members))
                members[player] = True
                values[:, player] += (worth(tuple(members)) - before) / (2 * ORDERS)
    return values


def impact(predict: Callable[[Array], Array], inputs: Array, rng: np.random.Generator) -> Array:
    """For each modality, its absolute values summed over classes and averaged over samples."""
    sample = inputs[rng.permutation(len(inputs))[:SAMPLES]]
    return np.abs(shapley_values(predict, sample, rng)).sum(axis=2).mean(axis=0)
