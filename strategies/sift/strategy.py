"""sift's half on the coordinator."""

import math
from dataclasses import replace

import numpy as np

from fedsift import settings
from fedsift.errors import UserError
from fedsift.models.model import Model
from fedsift.protocol import Plan, Pooled
from fedsift.records import Array
from fedsift.settings import Share, setting
from strategies.base import Strategy, by_site
from strategies.loop.hooks import Bid, Cohort, Round
from strategies.loop.state import State
from strategies.maths.grouping import Grouping
from strategies.maths.head_start import head_starts
from strategies.maths.selection import best, scaled
from strategies.sift import trials
from strategies.sift.adapting import unfitted
from strategies.sift.groups import find_groups
from strategies.sift.pooling import Pool, pooled
from strategies.sift.recipe import SiftRecipe

_NO_SUMS = (
    "it gets no other site's sums, so it learns from them in the rounds alone. Their classes are"
    " under min-class-size, they withhold its modalities, or its budget-down is too small"
)


class Sift(Strategy):
    class Options(settings.Options):
        share: Share = setting(0.25, "The share of bids that are taken in each round.")

    options: Options
    Recipe = SiftRecipe

    def plan(self) -> Plan:
        """In a round, sites bid from a forward pass, and only the chosen ones train."""
        exchange = {"signature": "sums", "head_start": True, "fusion": "weighted"}
        rounds = {"signal_encoder": "head", "train": "on-collect", "impact": True, "bits": 4}
        return super().plan().but(prior_in_loss=True, replay=True, **exchange, **rounds)

    def final_plan(self) -> Plan:
        """Only weighted fusion can use the sums. Without them, sites send class means and train."""
        plan = super().final_plan()
        unused = plan.signature == "sums" and not (plan.head_start and plan.fusion == "weighted")
        if plan.signature == "sums" and not unused and not issubclass(self.Recipe, SiftRecipe):
            raise UserError(
                f"The recipe of '{self.name}' must send sums. Derive it from Sift.Recipe."
            )
        return plan.but(signature="classes") if unused else plan

    def group(self, cohort: Cohort) -> Grouping:
        assert cohort.scale is not None, "class signatures come with moments"
        grouping = find_groups(cohort.signatures, cohort.scale, cohort.rng)
        if self.final_plan().signature == "sums":
            return grouping
        starts = head_starts(cohort.signatures, grouping.labels, cohort.scale, cohort.classes)
        return replace(grouping, head_starts=starts)

    def welcome(self, state: State, sites: dict[str, float]) -> dict[str, dict[str, Pooled]]:
        """A site's room is shared evenly, and what one modality leaves goes to the next."""
        found: dict[str, dict[str, Pooled]] = {site: {} for site in sites}
        rooms = dict(sites)
        for name in state.schema_.modalities if state.plan.signature == "sums" else ():
            pool = Pool(state, name)
            for site in sites:
                own = state.members[site].description.modalities
                wrapping = len(name.encode()) + 16
                if name in own:
                    share = rooms[site] / sum(other >= name for other in own)
                    sent = pool.for_site(site, share - wrapping, rooms[site] - wrapping)
                    if sent:
                        found[site][name] = sent
                        rooms[site] -= len(sent.pack()) + wrapping
        for site in sites if state.plan.signature == "sums" and len(state.members) > 1 else ():
            if not found[site]:
                state.members[site].notes = [_NO_SUMS]
        return found

    def review(self, state: State, round: int, reports: list[Array]) -> None:
        """The run has settled when the encoders' lead has not grown for a few rounds."""
        if state.plan.signature != "sums":
            return
        if not round:
            advice, measurable = trials.after_rehearsal(reports)
            state.settled = not measurable
        else:
            advice, lead = trials.after_round(reports, trials.Advice(**state.advice))
            most, since = state.memory.get("best lead", (0.0, 0))
            if lead >= most + trials.PROGRESS:
                most, since = state.memory["best lead"] = lead, round
            state.settled = round - since >= trials.PATIENCE
        state.advice = advice._asdict()
        state.settled &= not any(_NO_SUMS in member.notes for member in state.members.values())

    def shared_model(self, state: State, plain: Model) -> Model:
        """From all sites' sums. It keeps each group's too, for `fedsift adapt` to choose from."""
        if state.plan.signature != "sums":
            return plain
        sums, advice = {}, state.advice
        for name in state.schema_.modalities:
            pool = Pool(state, name)
            if pool.everyone:
                groups = list(pool.groups.values()) if len(pool.groups) > 1 else []
                each = (pooled(pool.everyone, group) for group in [None, *groups])
                sums[name] = [found for found in each if found]
                if groups:  # no one group's encoder suits everyone
                    advice = advice | {"sums": 1.0, "encoders": 0.0}
        return unfitted(plain.but(pooled=sums, advice=advice))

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
