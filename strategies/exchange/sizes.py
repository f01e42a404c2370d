"""How large a reply can be. Past that it is refused unread, and budgets reserve that much.

Each size is measured, by packing the largest record that the schema allows.
"""

from collections.abc import Iterable

import numpy as np

from fedsift import limits, protocol
from fedsift.common.records import Array
from fedsift.maths import metrics
from fedsift.scores.sheet import ScoreSheet
from fedsift.values import FinalScores, Profile, Schema, Terms
from strategies.method import Method

MANY = limits.SAMPLES
"""A count that takes as many bytes as any."""


class Sizes:
    def __init__(self, schema: Schema, method: Method) -> None:
        self._schema, self._method = schema, method
        trials = None if method.terms.privacy else _zeros(method.most_trials[0])
        self.scores = len(protocol.Scores(correct=MANY, trials=trials).pack())
        scores = None if method.terms.privacy else _largest_scores(schema, method.terms)
        self.closed = len(protocol.Closed(scores=scores, rho=1).pack())

    def signatures(self, site: Profile) -> int:
        contributions = self._method.largest_contributions(site, self._schema)
        return len(protocol.Signatures(contributions=contributions).pack())

    def least_signatures(self, site: Profile) -> int:
        contributions = self._method.smallest_contributions(site, self._schema)
        return len(protocol.Signatures(contributions=contributions).pack())

    def bids(self, parts: Iterable[str]) -> int:
        bid = protocol.RawBid(samples=MANY, loss=1, impact=1, drift=1, candidate=MANY)
        trials = _zeros(self._method.most_trials[1])
        bids = protocol.Bids(correct=MANY, trials=trials, bids=dict.fromkeys(parts, bid))
        return len(bids.pack())


def _zeros(count: int) -> Array | None:
    return np.zeros(count, "f4") if count else None


def _largest_scores(schema: Schema, terms: Terms) -> FinalScores:
    nothing = np.zeros((0, len(schema.classes)), bool)
    counts = dict.fromkeys(FinalScores.model_fields, MANY)
    sheet = ScoreSheet(schema, terms)
    arrays = {
        "sums": np.zeros(sheet.shape) if sheet.is_kept else None,
        "confusion": schema.labelling.confusion(nothing, nothing),
        "histograms": metrics.histograms(nothing, nothing),
        "alone_histograms": metrics.histograms(nothing, nothing),
    }
    return FinalScores.model_validate(counts | arrays)
