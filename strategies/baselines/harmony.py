"""Harmony, a re-implementation, in two stages.

First, FedAvg per modality. Then each site tunes its branches under a joint last layer, and only
that layer is averaged, within groups of sites whose branches drift alike. The groups are made
once, where the original makes them anew as training goes on.
"""

import logging

import numpy as np

from fedsift.config.settings import Share, setting
from fedsift.values import JOINT, Training
from strategies.base import Strategy
from strategies.fmcl import Clustering
from strategies.hooks import Bid, Round, Update
from strategies.parts import Part

log = logging.getLogger("fedsift")


class Harmony(Strategy):
    class Options(Clustering):
        first_stage: Share = setting(0.5, "The share of rounds spent on FedAvg per modality.")

    options: Options

    def encoder_training(self) -> Training:
        second_stage = int(self.options.first_stage * self.settings.most_rounds) + 1
        return (
            super()
            .encoder_training()
            .but(joint="features", joint_from=second_stage, keep_trained=True)
        )

    def select(self, round: Round) -> list[Bid]:
        return [bid for bid in round.bids if bid.modality == JOINT] or round.bids

    def average(self, round: Round, part: Part, updates: list[Update]) -> None:
        if part.name == JOINT and not part.memory:
            part.memory["grouped in round"] = round.number
            self._group_by_drift(part, [bid for bid in round.bids if bid.modality != JOINT])
        super().average(round, part, updates)

    def _group_by_drift(self, part: Part, bids: list[Bid]) -> None:
        from scipy.spatial.distance import pdist, squareform

        sites = sorted({bid.site for bid in bids})
        modalities = sorted({bid.modality for bid in bids})
        if not sites:
            return
        drift = np.zeros((len(sites), len(modalities)))
        for bid in bids:
            drift[sites.index(bid.site), modalities.index(bid.modality)] = bid.drift
        relative = drift / np.maximum(drift.max(axis=0), 1e-12)
        grouping = self.options.cut(squareform(pdist(relative)))
        if grouping.unmet:
            log.warning("Note: harmony: %s.", grouping.unmet)
        labels = grouping.labels
        for group in range(1, labels.max() + 1):
            part.split_off([sites[index] for index in np.flatnonzero(labels == group)])
