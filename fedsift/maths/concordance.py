"""Harrell's concordance: of pairs in which one has the event first, those that risks put in order.

The area under a ROC curve is the case in which all times are equal.
"""

import numpy as np

from fedsift.common.records import Array


def pairs(risks: Array, times: Array, events: Array) -> tuple[Array, Array]:
    """For each sample: the pairs that it is in, and those in order. Equal risks count a half.

    One who is censored at the time of another's event has outlasted that other.
    """
    events = events > 0
    ranks = np.unique(risks, return_inverse=True)[1]
    order = 2 * np.unique(times, return_inverse=True)[1] + ~events
    everyone = np.ones(len(risks), bool)
    outlasting, safer = _later(order, ranks, everyone)
    preceding, riskier = _later(order.max(initial=0) - order, ranks.max(initial=0) - ranks, events)
    return events * outlasting + preceding, events * safer + riskier


def _later(order: Array, ranks: Array, counted: Array) -> tuple[Array, Array]:
    """For each sample, the `counted` ones that are later; and those of them with a lower rank.

    Two ranks differ first in one bit, so a sort for each bit finds every pair once.
    """
    span = int(order.max(initial=0)) + 1

    def later_within(groups: Array, among: Array) -> Array:
        keys = np.sort((groups * span + order)[among])
        ends = np.searchsorted(keys, (groups + 1) * span)
        return ends - np.searchsorted(keys, groups * span + order, "right")

    lower = later_within(ranks, counted) / 2
    for bit in range(int(ranks.max(initial=0)).bit_length()):
        is_high = (ranks >> bit) % 2 == 1
        lower += is_high * later_within(ranks >> (bit + 1), counted & ~is_high)
    return later_within(np.zeros_like(ranks), counted), lower
