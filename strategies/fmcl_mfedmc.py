"""Both papers in one strategy: FMCL says who shares an encoder, and MFedMC who uploads it.

1. Once, each site sends its class means under the frozen embedder. FMCL groups the sites by them,
   and each group gets an encoder of its own for each modality.
2. In each round, every site trains its encoders, fits its private fusion over them, and bids each
   encoder's loss and Shapley impact.
3. As many encoders go up as under MFedMC, but the choice is made within the groups.

MFedMC's own choice would leave groups untrained: the sites with the lowest loss upload, the
encoders come to suit them, and they win again. Here an encoder that waits gains priority without
bound, and the sites of a group take turns.
"""

import logging
from collections import Counter, defaultdict, deque
from statistics import fmean

import numpy as np

from fedsift.common.records import Array
from fedsift.models.inputs import Inputs
from fedsift.values import Plan, Signature, Terms, Training
from strategies.fmcl import FMCL
from strategies.hooks import Bid, Round
from strategies.method import Method
from strategies.mfedmc import MFedMC

log = logging.getLogger("fedsift")


class WithinGroups(MFedMC):
    """MFedMC's priority, among the groups' encoders and not among one site's:

        worth    = impact_weight * impact + size_weight * (1 - size) + recency_weight
        priority = worth * sites * rounds since its last upload / (1 + its uploads in this round)

    Impact is the mean over the group's sites. It and size are min-max scaled over the encoders.
    """

    def select(self, round: Round) -> list[Bid]:
        by_encoder = defaultdict(list)
        for bid in filter(self.is_allowed, round.bids):
            by_encoder[bid.modality, bid.group].append(bid)
        if not by_encoder:
            return []
        encoders = list(by_encoder.values())
        most_sites, most_each = self.sites_to_upload(round), self.options.gamma

        impacts = [fmean(bid.impact for bid in bids) for bids in encoders]
        sizes = [bids[0].size for bids in encoders]
        worth = self.priorities(round, impacts, sizes, recency=np.ones(len(encoders)))
        waits = [len(bids) * min(bid.waited for bid in bids) for bids in encoders]
        queues = [self._in_turn(round, bids) for bids in encoders]

        chosen = []
        by_site: Counter[str] = Counter()
        granted = np.zeros(len(encoders))
        while waiting := [index for index, queue in enumerate(queues) if queue]:
            priorities = worth * waits / (1 + granted)
            index = max(waiting, key=priorities.__getitem__)
            bid = queues[index].popleft()
            has_place = bid.site in by_site or len(by_site) < most_sites
            if has_place and by_site[bid.site] < most_each:
                chosen.append(bid)
                by_site[bid.site] += 1
                granted[index] += 1
        return chosen

    def check(self, sites: dict[str, list[str]], complete: bool) -> None:
        super().check(sites, complete)
        if self.options.staleness_weight:
            log.warning("Note: staleness-weight has no effect here: a site's wait comes first.")

    def _in_turn(self, round: Round, bids: list[Bid]) -> deque[Bid]:
        """The site that has waited longest first, and of equals the one that MFedMC prefers."""
        merits = self.merits(round, [bid.loss for bid in bids])
        order = sorted(range(len(bids)), key=lambda index: (-bids[index].waited, -merits[index]))
        return deque(bids[index] for index in order)


class Directions(Method):
    """Class means in 8 bits, each scaled to fill them. FMCL compares only their directions."""

    def signature(self, inputs: Inputs, modality: str, rows: Array) -> Signature | None:
        signature = super().signature(inputs, modality, rows)
        if signature is None:
            return None
        largest = np.abs(signature.vectors).max(axis=1, keepdims=True)
        scaled = 127 * signature.vectors / np.where(largest, largest, 1)
        return signature.but(vectors=scaled.round().astype("i1"))


class FMCLMFedMC(FMCL, WithinGroups):  # type: ignore[misc]  # their options are joined
    name = "fmcl-mfedmc"

    def plan(self) -> Plan:
        """Linear fusion sees how sure each encoder is, where MFedMC's forest sees only labels."""
        return super().plan().but(fusion="linear", bits=4)

    def encoder_training(self) -> Training:
        """A head learns from the few uploads that a group gets. A new network needs many more."""
        return super().encoder_training().but(signal_encoder="head")

    def method_for(self, terms: Terms) -> type[Method]:
        return Directions if terms.plan.bits < 32 else Method
