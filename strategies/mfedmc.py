"""MFedMC (Yuan et al., arXiv:2401.16685): each site offers its best encoders, and few upload.

A site sends the three numbers behind each encoder's priority, and the priority is worked out here:

    priority = impact_weight * impact + size_weight * (1 - size) + recency_weight * recency

Impact and size are min-max scaled over the site's encoders. Recency is the rounds since the encoder
was last offered, taken or not, over the rounds so far. Sites are ranked by their mean loss over
all their encoders.
"""

import logging
from collections.abc import Iterable
from functools import cached_property
from statistics import fmean
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from fedsift.common.records import Array
from fedsift.config import settings
from fedsift.config.settings import Count, Share, listed, setting
from fedsift.errors import UserError, nearest
from fedsift.values import Plan
from strategies.base import Strategy, by_site
from strategies.hooks import Bid, Round
from strategies.maths.selection import Numbers, best, priority, scaled, share_of

log = logging.getLogger("fedsift")
Weight = Annotated[float, Field(ge=0, le=1)]


class MFedMC(Strategy):
    class Options(settings.Options):
        gamma: Count = setting(1, "Encoders that each site offers.")
        delta: Share = setting(0.2, "The share of sites that upload.")
        impact_weight: Weight = setting(1 / 3, "Of Shapley impact in an encoder's priority.")
        size_weight: Weight = setting(1 / 3, "Of being small.")
        recency_weight: Weight = setting(1 / 3, "Of not having been offered lately.")
        modalities: Literal["priority", "random"] = setting("priority", "What a site offers.")
        sites: Literal["lowest-loss", "highest-loss", "random"] = setting(
            "lowest-loss", "Which sites upload."
        )
        staleness_weight: Weight = setting(0.0, "Of a site's wait, against its loss.")
        allowed: str = setting("", "What some sites may upload: 'site-a: acc, gyro; site-b: acc'.")

    options: Options

    def plan(self) -> Plan:
        return super().plan().but(impact=True, fusion="forest")

    def check(self, sites: dict[str, list[str]], complete: bool) -> None:
        super().check(sites, complete)
        modalities = {name for held in sites.values() for name in held}
        for site, allowed in self._allowed.items():
            if site not in sites and site and not complete:
                log.warning("mfedmc.allowed names the site %r, which has not come yet.", site)
            elif site not in sites:
                raise _misspelt("site", site, sites)
            if unknown := allowed - modalities:
                raise _misspelt("modality", min(unknown), modalities)

    def select(self, round: Round) -> list[Bid]:
        sites = by_site(round.bids)
        offers = [offer for bids in sites.values() if (offer := self._offer(round, bids))]
        if not offers:
            return []
        offering = [sites[offer[0].site] for offer in offers]
        merits = self.merits(round, [fmean(bid.loss for bid in bids) for bids in offering])
        waits = np.array([min(bid.waited for bid in bids) for bids in offering])
        weight = self.options.staleness_weight
        scores = (1 - weight) * merits + weight * waits / round.number
        return [bid for index in best(scores, self.sites_to_upload(round)) for bid in offers[index]]

    def priorities(self, round: Round, impacts: Numbers, sizes: Numbers, recency: Numbers) -> Array:
        """Of encoders that compete for an upload."""
        options = self.options
        if options.modalities == "random":
            return round.rng.random(len(impacts))
        weights = options.impact_weight, options.size_weight, options.recency_weight
        return priority(impacts, sizes, recency, weights)

    def merits(self, round: Round, losses: Numbers) -> Array:
        """Of sites that compete for an upload, from 0 to 1."""
        loss = scaled(losses)
        by_rule = {
            "lowest-loss": 1 - loss,
            "highest-loss": loss,
            "random": round.rng.random(len(losses)),
        }
        return by_rule[self.options.sites]

    def sites_to_upload(self, round: Round) -> int:
        return share_of(len(by_site(round.bids)), self.options.delta)

    def is_allowed(self, bid: Bid) -> bool:
        return bid.site not in self._allowed or bid.modality in self._allowed[bid.site]

    def _offer(self, round: Round, bids: list[Bid]) -> list[Bid]:
        offered = round.memory.setdefault("offered", {}).setdefault(bids[0].site, {})
        waits = [min(bid.waited, round.number - offered.get(bid.modality, 0)) for bid in bids]
        scores = self.priorities(
            round,
            impacts=[bid.impact for bid in bids],
            sizes=[bid.size for bid in bids],
            recency=[wait / round.number for wait in waits],
        )
        ranked = [bids[index] for index in best(scores, len(bids))]
        offer = list(filter(self.is_allowed, ranked))[: self.options.gamma]
        offered |= {bid.modality: round.number for bid in offer}
        return offer

    @cached_property
    def _allowed(self) -> dict[str, set[str]]:
        rules = [rule.rpartition(":") for rule in self.options.allowed.split(";") if rule.strip()]
        return {site.strip(): set(listed(modalities)) for site, _, modalities in rules}


def _misspelt(what: str, name: str, known: Iterable[str]) -> UserError:
    return UserError(
        f"Setting 'mfedmc.allowed' names '{name}', which is no {what}. Did you mean"
        f" '{nearest(name, known)}'? Write it as 'site-a: acc, gyro; site-b: acc'."
    )
