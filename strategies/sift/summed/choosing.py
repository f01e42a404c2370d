"""A site's choice between the federation's noisy sums and its own exact ones."""

from collections.abc import Callable

from fedsift.maths import metrics
from strategies.site.learner import Fit


def better(joined: Fit, alone: Callable[[], Fit]) -> Fit:
    """The sums are taken if they bring classes that the site must know, or labels that it lacks.

    Otherwise cross-validation on its training samples decides, and a tie goes to its own.
    """
    learner = joined.learner
    counts = learner.targets.sum(axis=0)
    lacking = learner.plan.prior == "uniform" and not counts.all()
    if lacking or not counts.any():
        return joined
    own = alone()
    return joined if _right(joined) > _right(own) else own


def _right(fit: Fit) -> int:
    fusion, learner = fit.fusion, fit.learner
    decisions = fusion.decide(fusion.combine(fusion.inputs(fit.evidence)))
    return int(metrics.hits(learner.targets[learner.judged], decisions).sum())
