"""sift's hooks at the coordinator."""

import math

import numpy as np

from fedsift.config import settings
from fedsift.config.settings import Share, setting
from fedsift.models.designs import architecture
from fedsift.values import Kind, Plan, Terms, Training
from strategies.base import Strategy, by_site
from strategies.hooks import Bid, Cohort, Round
from strategies.maths.grouping import Grouping
from strategies.maths.selection import best, scaled
from strategies.method import Method
from strategies.sift import anomaly_methods, methods, outcome_methods
from strategies.sift.estimators.groups import find_groups


class Sift(Strategy):
    class Options(settings.Options):
        share: Share = setting(0.25, "The share of bids that are taken in each round.")

    options: Options

    def plan(self) -> Plan:
        """In a round, sites bid from a forward pass, and only the chosen ones train."""
        plan = super().plan().but(signature="classes", head_start=True, fusion="weighted")
        return plan.but(train="on-collect", impact=True, bits=4)

    def encoder_training(self) -> Training:
        return super().encoder_training().but(signal_encoder="head")

    def method_for(self, terms: Terms) -> type[Method]:
        if terms.validated:
            return outcome_methods.Validation
        if terms.reading.task == "anomaly":
            return anomaly_methods.NormalTotals if terms.masked else anomaly_methods.NormalSums
        if terms.reading.task:
            return outcome_methods.OutcomeTotals
        if not _uses_sums(terms.plan):
            return methods.GroupMeans
        if terms.noised:
            return methods.NoisySiteSums if terms.standing else methods.NoisyTotals
        return methods.ExactTotals if terms.masked else methods.SiteSums

    def needs_rounds(self, terms: Terms) -> bool:
        """The sums alone give a whole model, unless the study asks for more than heads."""
        training = terms.training
        kinds: tuple[Kind, ...] = "signal", "table", "image"
        only_heads = all(architecture(training, kind) == "head" for kind in kinds)
        is_simple = _uses_sums(terms.plan) and only_heads and training.candidates == 1
        return not is_simple or self.config()["rounds"] not in ("auto", 0)

    def group(self, cohort: Cohort) -> Grouping:
        assert cohort.scale is not None, "class signatures come with moments"
        return find_groups(cohort.signatures, cohort.scale, cohort.rng)

    def select(self, round: Round) -> list[Bid]:
        """The best bid of every group and modality, then the best of the rest.

        Impact, smallness and loss add up to at most 1, and waiting adds 1 for each full turn of
        the federation, so no site is passed over for long.
        """
        sites = by_site(round.bids).values()
        bids = [bid for site in sites for bid in site]
        impact = np.concatenate([scaled([bid.impact for bid in site]) for site in sites])
        smallness = 1 - scaled([bid.size for bid in bids])
        merit = (impact + smallness + scaled([bid.loss for bid in bids])) / 3
        waits = self.options.share * np.array([bid.waited for bid in bids])

        ranked = [bids[index] for index in best(merit + waits, len(bids))]
        firsts = {(bid.modality, bid.group): bid for bid in reversed(ranked)}
        chosen = list(dict.fromkeys([*firsts.values(), *ranked]))
        return chosen[: max(len(firsts), math.ceil(self.options.share * len(bids)))]


def _uses_sums(plan: Plan) -> bool:
    """Only weighted fusion can use the sums. Without them, sites send class means and train."""
    return plan.signature == "classes" and plan.head_start and plan.fusion == "weighted"
