"""Fitting unknown records to what was heard of them, and measuring how near that gets."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from torch import Tensor

from fedsift.common.records import Array

REBUILT = 0.1
"""A record is rebuilt if a guess is within this many deviations of it, as a root mean square."""

Equation = Callable[[Tensor], Tensor]
"""From all the unknown records to residuals, which are about zero for the true ones."""


class Nearness(NamedTuple):
    distance: float
    """The mean over the records, in deviations."""
    rebuilt: int


def solved(start: Array, equations: Sequence[Equation], steps: int) -> tuple[Array, float]:
    """The records that fit best from this start, by L-BFGS, and their squared residual."""
    guess = torch.tensor(start, requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [guess], max_iter=steps, history_size=30, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimiser.zero_grad()
        total = sum((equation(guess).square().sum() for equation in equations), 0 * guess.sum())
        total.backward()
        return total

    optimiser.step(loss)
    return guess.detach().numpy(), float(loss().detach())


def nearness(truth: Array, guess: Array, kinds: Array) -> Nearness:
    """Each record is paired with a guess of its own, of the same kind, as well as can be."""
    truth, guess = truth.reshape(len(truth), -1), guess.reshape(len(guess), -1)
    distances = cdist(truth, guess) / truth.shape[1] ** 0.5 + 1e6 * (kinds[:, None] != kinds)
    paired = distances[linear_sum_assignment(distances)]
    return Nearness(float(paired.mean()), int((paired < REBUILT).sum()))
