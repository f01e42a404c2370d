"""A run's sheet of sums: a row for all test samples, one as seen from elsewhere, and subgroups'."""

from typing import Any

import numpy as np

from fedsift.common.records import Array
from fedsift.scores import risk
from fedsift.scores.measures import Answers, Figures, OfRisk, measures_of
from fedsift.scores.ratios import with_interval
from fedsift.scores.subgroups import subgroups_of
from fedsift.values import FinalScores, Schema, Terms

ALL, ELSEWHERE, FIRST_SUBGROUP = 0, 1, 2
"""The second row is of the model that the other sites would have made without this one."""


class ScoreSheet:
    def __init__(self, schema: Schema, terms: Terms) -> None:
        self._schema, self._task = schema, terms.reading.task
        self._alarm_rate = terms.reading.alarm_rate
        self.is_kept = bool(self._task or terms.subgroups or schema.has_two_classes)
        """Otherwise the counts of right and wrong answers say all."""
        self.measures = measures_of(schema, terms.reading)
        self.subgroups = subgroups_of(schema, terms.subgroups)
        self.shape = FIRST_SUBGROUP + len(self.subgroups), len(self.measures.names), 3

    def sums(self, answers: Answers, elsewhere: Array | None, members: Array) -> Array:
        """`elsewhere` are outputs for the same samples, and `members` is (samples, subgroups)."""
        sums, without_rival = np.zeros(self.shape), answers._replace(rival=None)
        sums[ALL] = self.measures.sums(answers)
        if elsewhere is not None:
            sums[ELSEWHERE] = self.measures.sums(without_rival._replace(outputs=elsewhere))
        for index, rows in enumerate(members.T):
            sums[FIRST_SUBGROUP + index] = self.measures.sums(without_rival.take(rows))
        return sums

    def entries(self, scores: FinalScores, detailed: bool = True) -> dict[str, Any]:
        """What a summary says of one site's scores, or of a total. Curves are a detail."""
        if not self.is_kept:
            return {}
        sums = np.zeros(self.shape) if scores.sums is None else scores.sums
        figures = self._row(sums[ALL])
        entries: dict[str, Any] = {"measures": figures}
        if self._task:
            main = self.measures.main
            entries[main] = _value(figures[main])
            entries[f"alone_{main}"] = _value(figures["alone"])
        if self._task == "regression":
            entries["coverage"] = _value(figures["coverage"])
        if self._task == "anomaly":
            entries |= {name: _value(figures[name]) for name in ("false_alarms", "faults_found")}
            entries["false_alarms_asked"] = self._alarm_rate
        if sums[ELSEWHERE].any():
            entries["elsewhere"] = self._row(sums[ELSEWHERE])
        if self.subgroups and detailed:
            entries["subgroups"] = [
                {"column": group.column, "level": group.level, **self._row(row)}
                for group, row in zip(self.subgroups, sums[FIRST_SUBGROUP:], strict=True)
            ]
        if isinstance(self.measures, OfRisk):
            entries["risk"] = self._risk(scores, self.measures.event, figures, detailed)
        return entries

    def _row(self, sums: Array) -> dict[str, Any]:
        return {"samples": round(float(sums[0, 0])), **self.measures.figures(sums)}

    def _risk(
        self, scores: FinalScores, event: int, within_sites: Figures, detailed: bool
    ) -> dict[str, Any] | None:
        """From binned risks, which also compare patients at different sites."""
        counts, effect = scores.histograms[event], scores.design_effect
        if not (area := risk.area(counts, effect)):
            return None
        value, error = area
        entry: dict[str, Any] = {
            "event": self._schema.classes[event],
            "events": int(counts[1].sum()),
            "samples": int(counts.sum()),
            "auc": with_interval(value, error, "logit"),
            "alone": None,
            "gain": None,
            "calibration_slope": risk.calibration_slope(counts, effect),
        }
        alone_counts = None if scores.alone_histograms is None else scores.alone_histograms[event]
        if alone_counts is not None and (alone := risk.area(alone_counts, effect)):
            entry["alone"] = with_interval(*alone, "logit")
            gain, auc = _width(within_sites["gain"]), _width(within_sites["auc"])
            if alone_counts.sum() == counts.sum():
                # Only a site can pair the answers. So the gain is as much surer as it is there.
                paired = error * gain / auc if gain and auc else np.hypot(error, alone[1])
                entry["gain"] = with_interval(value - alone[0], float(paired), "plain")
        return entry | risk.curves(counts, effect) if detailed else entry


def _value(figure: Any) -> float | None:
    return figure["value"] if figure else None


def _width(figure: Any) -> float:
    return figure["high"] - figure["low"] if figure and figure["low"] is not None else 0.0
