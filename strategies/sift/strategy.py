"""sift's half on the coordinator."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from flwr.serverapp import Grid

from fedsift.common.records import Array
from fedsift.config import settings
from fedsift.config.settings import Share, setting
from fedsift.errors import UserError
from fedsift.models.encoders import architecture
from fedsift.models.model import Model
from fedsift.values import Kind, Plan, Pooled
from strategies.base import Strategy, by_site
from strategies.loop.hooks import Bid, Cohort, Round
from strategies.loop.state import State
from strategies.maths.grouping import Grouping
from strategies.maths.head_start import head_starts
from strategies.maths.selection import best, scaled
from strategies.sift import trials
from strategies.sift.adapting import from_sums
from strategies.sift.groups import find_groups
from strategies.sift.pooling import Pool, Seat, portions
from strategies.sift.recipe import SiftRecipe
from strategies.sift.summed import run as summed
from strategies.sift.sums import Sums, Totals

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

    def only_sums(self, plan: Plan) -> bool:
        """Whether one exchange of sums is all that this study needs."""
        kinds: tuple[Kind, ...] = "signal", "table", "image"
        networks = plan.joint or any(architecture(plan, kind) != "head" for kind in kinds)
        sums = plan.signature == "sums" and plan.head_start and plan.fusion == "weighted"
        return (
            sums
            and not networks
            and plan.candidates == 1
            and self.config()["rounds"] in ("auto", 0)
        )

    def _check_guards(self, plan: Plan) -> None:
        if not (self.only_sums(plan) and self.Recipe is SiftRecipe):
            super()._check_guards(plan)

    def _run(self, grid: Grid, out: Path) -> dict[str, Any]:
        if not self.settings.guarded:
            return super()._run(grid, out)
        return summed.run(self, self.settings, self.config(), grid, out)

    def group(self, cohort: Cohort) -> Grouping:
        assert cohort.scale is not None, "class signatures come with moments"
        grouping = find_groups(cohort.signatures, cohort.scale, cohort.rng)
        if self.final_plan().signature == "sums":
            return grouping
        starts = head_starts(cohort.signatures, grouping.labels, cohort.scale, cohort.classes)
        return replace(grouping, head_starts=starts)

    def welcome(self, state: State, sites: dict[str, float]) -> dict[str, dict[str, Pooled]]:
        if state.plan.signature != "sums":
            return {}
        pools, found = _pools(state), {}
        for site, room in sites.items():
            member, seats = state.members[site], {}
            for name in member.description.modalities:
                group = state.parts[name].members[site] if name in member.moments else None
                seats[name] = Seat(pools[name], _totals(state, site, name), group)
            found[site] = portions(seats, room)
            if not found[site] and len(state.members) > 1:
                member.notes = [_NO_SUMS]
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
        return (
            from_sums(plain, _pools(state), state.advice)
            if state.plan.signature == "sums"
            else plain
        )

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


def _pools(state: State) -> dict[str, Pool]:
    pools = {name: Pool() for name in state.schema_.modalities}
    for site in sorted(state.members):
        for name in state.members[site].scatters:
            if own := _totals(state, site, name):
                pools[name].add(own, state.parts[name].members[site])
    return pools


def _totals(state: State, site: str, name: str) -> Totals | None:
    member, schema = state.members[site], state.schema_
    if name not in member.scatters:
        return None
    sent = member.signatures[name], member.moments[name], member.scatters[name]
    return Totals.of(Sums.received(*sent, len(schema.classes), schema.labelling))
