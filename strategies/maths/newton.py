"""A maximum of the likelihood from summed derivatives, and what cannot be estimated.

A Hessian is many numbers. So it is asked for at the start and at the end, and BFGS updates it in
between. The fit ends only on a true Hessian, which gives the standard errors.
"""

from typing import NamedTuple

import numpy as np

from fedsift.common.records import Array

LONGEST_MOVE = 3.0
"""How far one term may move a row's score in one step."""
NEARLY, SETTLED = 1e-4, 1e-5
"""Newton decrements, which are squared steps in standard errors."""
RUNAWAY_DECREMENT, RUNAWAY_MOVE = 0.02, 0.4
"""A term runs away to infinity if the loss has all but settled while it still moves so far."""
PERFECT_LOSS = 0.3
"""With less, every row is predicted rightly."""
QUASI_STEPS = 10
"""After these, every step asks for the Hessian."""
SINGULAR = 1e-5


class Sums(NamedTuple):
    rows: float
    loss: float
    gradient: Array
    hessian: Array | None


class Newton:
    def __init__(self, spans: Array, is_quadratic: bool) -> None:
        """`spans` are how far each term usually varies between rows."""
        size = len(spans)
        self.point = np.zeros(size)
        self.wants_hessian, self.is_done = True, False
        self.loss, self.rank, self.covariance = np.inf, 0, np.zeros((size, size))
        self.constant, self.collinear, self.runaway = np.zeros((3, size), bool)
        self._spans, self._is_quadratic = spans, is_quadratic
        self._last: tuple[Array, Sums] | None = None
        self._basis, self._steps = np.eye(size), 0

    def take(self, sums: Sums) -> None:
        """Step on from the derivatives at `point`."""
        self._steps += 1
        if self._last and self._last[1].rows != sums.rows:  # a site has left
            self._last, self.wants_hessian = None, True
        if self._last is None:
            if sums.hessian is None:
                return
            self._find_basis(sums.hessian)
        elif sums.loss > self._last[1].loss + SETTLED:
            self.point = (self.point + self._last[0]) / 2
            return

        self._update_covariance(sums)
        step = -self.covariance @ sums.gradient
        decrement, moves = -float(step @ sums.gradient), np.abs(step) * self._spans
        self._last, self.loss = (self.point, sums), sums.loss - decrement / 2
        if sums.hessian is not None and self._is_quadratic:
            self.point, self.is_done = self.point + step, True
            return
        self.point = self.point + step / max(moves.max() / LONGEST_MOVE, 1)
        if sums.hessian is not None:
            self.runaway = (moves > RUNAWAY_MOVE) | (sums.loss < PERFECT_LOSS)
            enough = RUNAWAY_DECREMENT if self.runaway.any() else SETTLED
            self.is_done = decrement < enough or sums.loss < PERFECT_LOSS
        self.wants_hessian = decrement < NEARLY or self._steps >= QUASI_STEPS

    def _find_basis(self, hessian: Array) -> None:
        """Keep to the directions in which the rows vary."""
        diagonal = hessian.diagonal()
        self.constant = diagonal <= SINGULAR * max(diagonal.max(), 1)
        scales = np.where(self.constant, 0, diagonal.clip(1e-30) ** -0.5)
        values, axes = np.linalg.eigh(hessian * scales * scales[:, None])
        is_flat = values < SINGULAR
        self.collinear = ((axes[:, is_flat] ** 2).sum(axis=1) > 1e-3) & ~self.constant
        self._basis = axes[:, ~is_flat] * scales[:, None]
        self.rank = self._basis.shape[1]

    def _update_covariance(self, sums: Sums) -> None:
        if sums.hessian is not None:
            values, axes = np.linalg.eigh(self._basis.T @ sums.hessian @ self._basis)
            roots = self._basis @ axes / np.sqrt(values.clip(1e-10))
            self.covariance = roots @ roots.T
        elif self._last:
            moved, changed = self.point - self._last[0], sums.gradient - self._last[1].gradient
            if (product := moved @ changed) > 0:
                keep = np.eye(len(moved)) - np.outer(moved, changed) / product
                self.covariance = keep @ self.covariance @ keep.T + np.outer(moved, moved) / product
