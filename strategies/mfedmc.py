"""MFedMC (Yuan et al., arXiv:2401.16685): each site offers its best encoders, and few upload.

A site sends the three numbers behind each encoder's priority, and the priority is worked out here.
"""

import logging
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from fedsift import settings
from fedsift.protocol import Plan
from fedsift.settings import Count, Share, listed, setting
from strategies.base import Strategy, by_site
from strategies.loop.hooks import Bid, Round
from strategies.maths.selection import best, priority, scaled

log = logging.getLogger("fedsift")
Weight = Annotated[float, Field(ge=0, le=1)]


class MFedMC(Strategy):
    class Options(settings.Options):
        gamma: Count = setting(1, "Encoders that each site offers.")
        delta: Share = setting(0.2, "The share of sites that upload.")
        impact_weight: Weight = setting(1 / 3, "Of Shapley impact in an encoder's priority.")
        size_weight: Weight = setting(1 / 3, "Of being small.")
        recency_weight: Weight = setting(1 / 3, "Of not having been used lately.")
        modalities: Literal["priority", "random"] = setting("priority", "What a site offers.")
        sites: Literal["lowest-loss", "highest-loss", "random"] = setting(
            "lowest-loss", "Which sites upload."
        )
        staleness_weight: Weight = setting(0.0, "Of a site's wait, against its loss.")
        allowed: str = setting("", "What some sites may upload: 'site-a: acc, gyro; site-b: acc'.")

    options: Options

    def plan(self) -> Plan:
        return super().plan().but(impact=True, fusion="forest")

    def select(self, round: Round) -> list[Bid]:
        sites = by_site(round.bids)
        for site, modalities in self._allowed().items() if round.number == 1 else ():
            if site not in sites or modalities - {bid.modality for bid in sites[site]}:
                log.warning(
                    "mfedmc.allowed names %r with %s, and no such bid came.", site, modalities
                )
        offers = [offer for bids in sites.values() if (offer := self._offer(round, bids))]
        if not offers:
            return []
        loss = scaled([float(np.mean([bid.loss for bid in offer])) for offer in offers])
        merit = {
            "lowest-loss": 1 - loss,
            "highest-loss": loss,
            "random": round.rng.random(len(offers)),
        }[self.options.sites]
        waits = np.array([min(bid.waited for bid in sites[offer[0].site]) for offer in offers])
        weight = self.options.staleness_weight
        scores = (1 - weight) * merit + weight * waits / round.number
        count = max(1, int(np.rint(self.options.delta * len(sites))))
        return [bid for index in best(scores, count) for bid in offers[index]]

    def _offer(self, round: Round, bids: list[Bid]) -> list[Bid]:
        options = self.options
        scores = priority(
            [bid.impact for bid in bids],
            [bid.size for bid in bids],
            [bid.waited / round.number for bid in bids],
            (options.impact_weight, options.size_weight, options.recency_weight),
        )
        if options.modalities == "random":
            scores = round.rng.random(len(bids))
        ranked = [bids[index] for index in best(scores, len(bids))]
        allowed = self._allowed().get(bids[0].site)
        return [bid for bid in ranked if allowed is None or bid.modality in allowed][
            : options.gamma
        ]

    def _allowed(self) -> dict[str, set[str]]:
        rules = [rule.rpartition(":") for rule in self.options.allowed.split(";") if rule.strip()]
        return {site.strip(): set(listed(modalities)) for site, _, modalities in rules}
