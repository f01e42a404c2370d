"""Harmony, a re-implementation, in two stages.

First, FedAvg per modality. Then each site tunes its branches under a joint last layer, and only
that layer is averaged, within groups of sites whose branches drift alike. The groups are made
once, where the original makes them anew as training goes on.
"""

import numpy as np
from scipy.spatial.distance import pdist, squareform

from fedsift.config.settings import Share, setting
from fedsift.values import JOINT, Plan
from strategies.base import Strategy, by_site
from strategies.fmcl import Clustering
from strategies.loop.hooks import Bid, Round, Update
from strategies.loop.state import Part


class Harmony(Strategy):
    class Options(Clustering):
        first_stage: Share = setting(0.5, "The share of rounds spent on FedAvg per modality.")

    options: Options

    def plan(self) -> Plan:
        second_stage = int(self.options.first_stage * self.settings.most_rounds) + 1
        return super().plan().but(joint="features", joint_from=second_stage, keep_trained=True)

    def select(self, round: Round) -> list[Bid]:
        return [bid for bid in round.bids if bid.modality == JOINT] or round.bids

    def average(self, round: Round, part: Part, updates: list[Update]) -> None:
        if part.name == JOINT and not part.memory:
            part.memory["grouped in round"] = round.number
            branches = [bid for bid in round.bids if bid.modality != JOINT]
            names, sites = sorted({bid.modality for bid in branches}), by_site(branches)
            drift = np.zeros((len(sites), len(names)))
            for row, bids in enumerate(sites.values()):
                drift[row, [names.index(bid.modality) for bid in bids]] = [b.drift for b in bids]
            if len(sites) > 1:
                relative = drift / np.maximum(drift.max(axis=0), 1e-12)
                labels = self.options.cut(squareform(pdist(relative))).labels
                for group in range(1, labels.max() + 1):
                    part.split_off([s for s, g in zip(sites, labels, strict=True) if g == group])
        super().average(round, part, updates)
