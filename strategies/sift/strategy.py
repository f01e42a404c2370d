"""sift: groups only where data differ, a head start from signatures, and small messages.

Sites bid from a forward pass, and only the chosen ones train.
"""

import math
from dataclasses import replace

import numpy as np

from fedsift import settings
from fedsift.protocol import Plan
from fedsift.settings import Share, setting
from strategies.base import Strategy, by_site
from strategies.loop.hooks import Bid, Cohort, Round
from strategies.maths.grouping import Grouping
from strategies.maths.selection import best, scaled
from strategies.sift.groups import find_groups
from strategies.sift.head_start import head_starts


class Sift(Strategy):
    class Options(settings.Options):
        share: Share = setting(0.25, "The share of bids that are taken in each round.")

    options: Options

    def plan(self) -> Plan:
        return (
            super()
            .plan()
            .but(
                signature="classes",
                head_start=True,
                signal_encoder="head",
                train="on-collect",
                impact=True,
                prior_in_loss=True,
                replay=True,
                fusion="weighted",
                bits=4,
            )
        )

    def group(self, cohort: Cohort) -> Grouping:
        assert cohort.scale is not None, "class signatures come with moments"
        grouping = find_groups(cohort.signatures, cohort.scale, cohort.rng)
        starts = head_starts(cohort.signatures, grouping.labels, cohort.scale, cohort.classes)
        return replace(grouping, head_starts=starts)

    def select(self, round: Round) -> list[Bid]:
        """The best bid of every group and modality, then the best of the rest.

        Impact, smallness and loss add up to at most 1, and waiting adds 1 for each full turn of
        the federation, so no site is passed over for long.
        """
        bids = [bid for own in by_site(round.bids).values() for bid in own]
        impact = [x for own in by_site(bids).values() for x in scaled([b.impact for b in own])]
        merit = (impact + (1 - scaled([b.size for b in bids])) + scaled([b.loss for b in bids])) / 3
        waits = self.options.share * np.array([bid.waited for bid in bids])
        ranked = [bids[index] for index in best(merit + waits, len(bids))]
        firsts = {(bid.modality, bid.group): bid for bid in reversed(ranked)}
        chosen = list(dict.fromkeys([*firsts.values(), *ranked]))
        return chosen[: max(len(firsts), math.ceil(self.options.share * len(bids)))]
