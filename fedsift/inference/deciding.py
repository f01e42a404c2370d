"""From a model's outputs to answers, under the user's prevalence, thresholds and times."""

from collections.abc import Mapping, Sequence
from itertools import compress
from numbers import Real

import numpy as np

from fedsift.common.records import Array
from fedsift.data.samples import ANOMALY, NORMAL
from fedsift.errors import UserError, nearest
from fedsift.models.model import Model
from fedsift.models.stack import Alarm, Hazard, Interval

Shares = Mapping[str, float] | None
_LEAST = 1e-6
"""A class that the model has ruled out stays so, whatever its prevalence."""


class Decider:
    def __init__(
        self,
        model: Model,
        threshold: Shares = None,
        prevalence: Shares = None,
        at: Sequence[float] = (),
    ) -> None:
        if model.reading.task and (threshold or prevalence):
            raise UserError(
                f"A threshold or a prevalence needs classes, and this is {model.reading.task}."
            )
        self._times = _checked_times(model, at)
        self._fusion, self._labels = model.fusion, model.schema_.labelling
        self._classes = model.classes
        self._thresholds = _by_class(threshold, model.schema_.classes, "threshold")
        self._shift = _shift(model, prevalence) if prevalence else None

    def estimates(self, outputs: Array) -> dict[str, Array]:
        """The answers that are numbers, by their column. Classes have none."""
        if isinstance(self._fusion, Alarm):
            return {"score": outputs[:, 0]}
        if isinstance(self._fusion, Interval):
            return dict(zip(("prediction", "low", "high"), outputs.T, strict=True))
        if not isinstance(self._fusion, Hazard):
            return {}
        estimates = {"risk": outputs[:, 0]}
        for time in self._times:
            estimates[f"survival_{time:.12g}"] = np.exp(
                -self._fusion.cumulative(outputs[:, 0], time)
            )
        return estimates

    def probabilities(self, of_model: Array) -> Array:
        """By Bayes' rule, each class's odds grow by its prevalence over the model's own."""
        if self._shift is None:
            return of_model
        return self._labels.shifted(of_model.astype("f8"), self._shift)

    def labels(self, outputs: Array) -> list[str]:
        """Each sample's classes joined by '|', or whether it is normal. Other tasks have none."""
        if isinstance(self._fusion, Alarm):
            return np.where(outputs[:, 0] > 1, ANOMALY, NORMAL).tolist()
        if not self._classes:
            return []
        decisions = self.decide(self.probabilities(outputs))
        return ["|".join(compress(self._classes, row)) for row in decisions.tolist()]

    def decide(self, probabilities: Array) -> Array:
        """A class with a threshold is given if it reaches that, and otherwise not.

        Where classes compete and several reach theirs, it is the one furthest above.
        """
        bound = ~np.isnan(self._thresholds)
        if not bound.any():
            return self._fusion.decide(probabilities)
        reached = probabilities >= self._thresholds
        if not self._labels.exclusive:
            return np.where(bound, reached, self._fusion.decide(probabilities))
        above = np.log1p(probabilities / np.fmax(self._thresholds, 1e-300))
        return self._labels.decide(np.where(bound, above + np.where(reached, 2, -2), probabilities))


def _checked_times(model: Model, times: Sequence[float]) -> Sequence[float]:
    for time in times:
        if not isinstance(model.fusion, Hazard):
            raise UserError(
                "Survival at a time takes a model from task=survival, and this is none."
            )
        if not (isinstance(time, Real) and 0 <= time <= model.fusion.horizon):
            raise UserError(
                f"Survival at {time} is unknown: the model's follow-up is from 0 to"
                f" {model.fusion.horizon:g}, in the units of '{model.reading.duration_column[0]}'."
            )
    return times


def _shift(model: Model, prevalence: Shares) -> Array:
    """What is added to each logit. Classes that are not named keep their shares of the rest."""
    labels = model.schema_.labelling
    wanted = _by_class(prevalence, model.schema_.classes, "prevalence")
    if (prior := model.prior) is None:
        raise UserError(
            "This model does not know how common its classes were, so no prevalence can be set."
            " Use a site's model, or fit this one with `fedsift adapt`."
        )
    assumed = labels.probabilities(prior.astype("f8")).clip(_LEAST, 1 - _LEAST)
    rest = np.isnan(wanted)
    left = 1 - wanted[~rest].sum() if labels.exclusive else assumed[rest].sum()
    if labels.exclusive and (left < -0.02 or (left > 0.02 and not rest.any())):
        raise UserError(f"The prevalences add up to {1 - left:.3g}. All classes together have 1.")
    wanted[rest] = assumed[rest] * left / max(assumed[rest].sum(), _LEAST)
    return labels.logits(wanted.clip(1e-12, 1 - 1e-12)) - labels.logits(assumed)


def _by_class(given: Shares, classes: list[str], what: str) -> Array:
    """The given values in the order of `classes`, with NaN for a class that is not named."""
    values = np.full(len(classes), np.nan)
    if not isinstance(given, Mapping | None):
        raise UserError(f"Give the {what} by class, as in {{{classes[-1]!r}: 0.1}}.")
    for name, value in (given or {}).items():
        if str(name) not in classes:
            hint = nearest(str(name), classes)
            raise UserError(f"The {what} names '{name}', which is no class. Did you mean '{hint}'?")
        if not (isinstance(value, Real) and 0 <= float(value) <= 1):
            raise UserError(f"The {what} of '{name}' is {value}. Give a number from 0 to 1.")
        values[classes.index(str(name))] = value
    return values
