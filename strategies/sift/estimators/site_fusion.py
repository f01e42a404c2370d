"""A site's intervals or baseline hazard: the federation's, moved by what its samples show."""

import numpy as np

from fedsift.common.records import Array
from fedsift.maths import cox
from fedsift.models.stack import COVERAGE, NORMAL_REACH, Hazard, Interval
from strategies.sift import config


def blank(task: str, truth: Array) -> Interval | Hazard:
    """Where the federation has none to give."""
    if task == "survival":
        return Hazard(weights=np.zeros(0), times=np.zeros(1), hazards=np.zeros(1))
    numbers = truth[:, 0] if len(truth) else np.zeros(1)
    return Interval(
        weights=np.zeros(0),
        mean=float(numbers.mean()),
        deviation=float(numbers.std()) or 1.0,
        below=NORMAL_REACH,
        above=NORMAL_REACH,
    )


def stacked(scores: Array, numbers: Array, usual: Array) -> Array:
    """Least squares' weights, none negative, and pulled towards the usual ones."""
    from scipy.optimize import nnls

    pull = np.sqrt(config.STACKING_PULL * (numbers - scores @ usual).var() + 1e-12)
    matrix = np.vstack([scores - scores.mean(axis=0), pull * np.eye(len(usual))])
    return np.asarray(nnls(matrix, np.r_[numbers - numbers.mean(), pull * usual])[0])


def slope(shared: Interval, scores: Array, numbers: Array) -> float:
    """What the site multiplies the shared scores by. It is a random effect about one."""
    centred = scores - scores.mean()
    precision = shared.slope_variance * (centred @ centred) + _within(shared)
    return float(1 + shared.slope_variance * (centred @ (numbers - scores)) / precision)


def _within(shared: Interval) -> float:
    """The variance of the errors within a site."""
    return (shared.above / NORMAL_REACH) ** 2 - shared.site_variance


def interval(start: Interval, blocks: Array, numbers: Array, is_shared: bool) -> Interval:
    """`blocks` have held-out scores, and `numbers` are in the start's deviations."""
    scores, present = blocks[..., 0], blocks[..., 1] > 0
    count, is_complete = len(numbers), present.all(axis=1)
    if scores.shape[1] > 1 and is_complete.sum() >= config.FEWEST_FOR_OWN:
        start = start.but(weights=stacked(scores[is_complete], numbers[is_complete], start.weights))

    # The site's mean error is a random effect.
    errors = numbers - start.scores(blocks)
    within = _within(start)
    trust = count / (count + within / start.site_variance) if is_shared else 1.0
    fusion = start.but(bias=start.bias + trust * errors.mean(), site_variance=0, slope_variance=0)
    errors = errors - trust * errors.mean()
    usual = NORMAL_REACH * (within + start.site_variance * (1 - trust)) ** 0.5

    fusion = _with_growth(fusion, fusion.scores(blocks), errors)
    errors = errors / fusion.spread(fusion.scores(blocks))
    tail = (1 - COVERAGE) / 2
    low, high = np.quantile(errors, [tail, 1 - tail], method="weibull")  # as conformal ones are
    own = count / (count + config.INTERVAL_SAMPLES * (1 if is_shared else 0.1))
    singly = [
        np.std((numbers - scores[:, branch])[present[:, branch]]) / (errors.std() + 1e-9)
        for branch in range(scores.shape[1])
        if present[:, branch].sum() >= config.FEWEST_FOR_OWN and is_complete.mean() > 0.5
    ]
    return fusion.but(
        below=max(own * -low + (1 - own) * usual, 0),
        above=max(own * high + (1 - own) * usual, 0),
        widening=max([1.0, *singly]) if scores.shape[1] > 1 else 1.0,
    )


def _with_growth(fusion: Interval, scores: Array, errors: Array) -> Interval:
    """The size of the errors is regressed on the score, with the weights of a gamma model."""
    sizes, matrix = np.abs(errors), np.c_[np.ones(len(scores)), scores]
    trust = len(scores) / (len(scores) + config.GROWTH_SAMPLES)
    for _ in range(3):
        spread = fusion.spread(scores)
        level, slope = np.linalg.lstsq(matrix / spread[:, None], sizes / spread)[0]
        if level <= 0:
            break
        fusion = fusion.but(growth=float(np.clip(trust * slope / level, -1, 1)))
    return fusion


def hazard(start: Hazard, scores: Array, truth: Array, patients: Array, fewest: int) -> Hazard:
    """Breslow's baseline from the site's events, averaged with the federation's where both reach.

    Its knots are rounded, and `fewest` patients' events lie between any two.
    """
    durations, happened = truth.T
    last_seen = np.sort([*dict(sorted(zip(patients.tolist(), durations, strict=True))).values()])
    if len(last_seen) < fewest:
        return start
    event_times = np.sort(durations[happened > 0])
    rows_each = fewest * len(durations) // len(last_seen)
    spacing = max(rows_each, len(event_times) // config.BASELINE_KNOTS)
    end = float(f"{last_seen[-fewest]:.3g}")
    inner = [float(f"{time:.2g}") for time in event_times[spacing - 1 : -rows_each : spacing]]
    knots = np.unique([0, end, *(time for time in inner if time < end)])
    own = cox.cumulative_hazard(scores.clip(-50, 50), durations, happened, knots)
    own[0] = 0

    times = np.union1d(knots, start.times)
    own_steps = np.diff(np.interp(times, knots, own))
    shared_steps = np.diff(np.interp(times, start.times, start.hazards))
    trust = happened.sum() / (happened.sum() + config.BASELINE_EVENTS)
    expected = start.cumulative(scores, durations).sum()
    level = (happened.sum() + config.BASELINE_EVENTS) / (expected + config.BASELINE_EVENTS)
    shares = np.select([times[1:] > end, times[1:] > start.horizon], [0, 1], trust)
    steps = shares * own_steps + (1 - shares) * level * shared_steps
    return start.but(times=times, hazards=np.r_[0, steps.cumsum()])
