"""The statistics of how sites' own models do, under a secure sum."""

from typing import Any

import numpy as np

from fedsift.maths import metrics
from fedsift.privacy.vectors import Arrays, Field, Key
from fedsift.values import FinalScores
from strategies.scores import gain_interval, score_entries
from strategies.sift.estimators import tuning
from strategies.statistic import Phase, SiteData, Statistic, Totals


class Trials(Statistic):
    name = "trials"
    needs = "secure-sum"
    phase = Phase.AFTER_ENROLMENT

    def fields(self, totals: Totals) -> dict[Key, Field]:
        return {("", "trials"): Field(tuning.tally([]).shape, 48, 2.0**-10)}

    def compute(self, site: SiteData, totals: Totals) -> Arrays:
        trials = site.trials()
        return {} if trials is None else {("", "trials"): tuning.tally([trials])}

    def learn(self, totals: Totals) -> None:
        totals.hyperparameters = tuning.tuned(totals[self.name]["", "trials"])._asdict()


class Scores(Statistic):
    name = "scores"
    needs = "secure-sum"
    phase = Phase.AFTER_CLOSE
    from_every_site = True

    COUNTS = ("correct", "alone_correct", "majority_correct", "rare", "rare_correct")

    def fields(self, totals: Totals) -> dict[Key, Field]:
        nothing = np.zeros((0, len(totals.schema.classes)), bool)
        histograms = Field(metrics.histograms(nothing, nothing).shape, 32, 1.0)
        return {
            ("", "counts"): Field((len(self.COUNTS) + 2,), 32, 1.0),
            ("", "confusion"): Field(
                totals.schema.labelling.confusion(nothing, nothing).shape, 32, 1.0
            ),
            ("", "histograms"): histograms,
            ("", "alone_histograms"): histograms,
            ("", "losses"): Field((2,), 48, 2.0**-10),
        }

    def compute(self, site: SiteData, totals: Totals) -> Arrays:
        scores = site.scores(totals.hyperparameters)
        tested = scores.histograms[0].sum()
        comparable = tested if site.classes else 0
        counts = [*(getattr(scores, key) for key in self.COUNTS), tested, comparable]
        return {
            ("", "counts"): np.array(counts),
            ("", "confusion"): scores.confusion,
            ("", "histograms"): scores.histograms,
            ("", "alone_histograms"): np.asarray(scores.alone_histograms),
            ("", "losses"): np.array([scores.loss, scores.alone_loss]),
        }

    def report(self, totals: Totals) -> dict[str, Any]:
        arrays: dict[str, Any] = {
            key: array.astype("i8") for (_, key), array in totals[self.name].items()
        }
        del arrays["losses"]
        if (losses := totals[self.name]["", "losses"].clip(0)).any():
            arrays["loss"], arrays["alone_loss"] = losses.tolist()
        *counts, tested, comparable = arrays.pop("counts").clip(0).tolist()
        total = FinalScores.model_construct(**dict(zip(self.COUNTS, counts, strict=True)), **arrays)
        interval = gain_interval([(total, tested)]) if tested == comparable else None
        return score_entries(total, tested, comparable) | {"gain_interval": interval}
