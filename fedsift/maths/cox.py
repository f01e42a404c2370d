"""Cox's partial likelihood for one stratum, with Efron's rule for tied times.

With risks w = exp(score), the l-th of d events at one time has the denominator

    D = (sum of w over all still at risk) - l / d * (sum of w over those d)

and the loss is the sum over the events of log D - score.
"""

import numpy as np

from fedsift.common.records import Array

_WIDEST_SCORES = 200.0
"""A score this far below the highest counts as that far, so that no denominator is zero."""


class PartialLikelihood:
    def __init__(self, scores: Array, times: Array, events: Array) -> None:
        self._events = events = events > 0
        self._times = np.unique(times, return_inverse=True)[1]
        self._count = int(self._times.max(initial=-1)) + 1
        scores = (scores - scores.max(initial=-np.inf)).clip(-_WIDEST_SCORES)
        self._risks = np.exp(scores)

        order = np.flatnonzero(events)[np.argsort(self._times[events], kind="stable")]
        self._when = self._times[order]
        earlier_ties = np.arange(len(order)) - np.searchsorted(self._when, self._when)
        self._gone = earlier_ties / np.bincount(self._when)[self._when]
        self._denominators = self._over_risk_sets(self._risks)

        self.losses = np.zeros(len(scores))
        self.losses[order] = np.log(self._denominators) - scores[order]
        hazards = np.bincount(self._when, 1 / self._denominators, self._count)
        spared = np.bincount(self._when, self._gone / self._denominators, self._count)
        own_hazards = hazards.cumsum()[self._times] - events * spared[self._times]
        self.expected = self._risks * own_hazards
        """Each row's events. Less those that were seen, it is the gradient by the row's score."""

    def information(self, matrix: Array) -> Array:
        """The Hessian of the loss by the coefficients, where the scores are matrix @ those."""
        sums = [self._over_risk_sets(self._risks * column) for column in matrix.T]
        means = np.array(sums) / self._denominators
        return np.asarray((matrix.T * self.expected) @ matrix - means @ means.T)

    def _over_risk_sets(self, values: Array) -> Array:
        """For each event, the sum of the values over those at risk."""
        at_risk = np.bincount(self._times, values, self._count)[::-1].cumsum()[::-1]
        tied = np.bincount(self._times, values * self._events, self._count)
        return np.asarray(at_risk[self._when] - self._gone * tied[self._when])


def cumulative_hazard(scores: Array, times: Array, events: Array, at: Array) -> Array:
    """Breslow's estimate at these times, for a score of zero."""
    distinct, positions = np.unique(times, return_inverse=True)
    at_risk = np.bincount(positions, np.exp(scores))[::-1].cumsum()[::-1]
    hazards = np.r_[0, np.cumsum(np.bincount(positions, events) / at_risk)]
    return np.asarray(hazards[np.searchsorted(distinct, at, "right")])
