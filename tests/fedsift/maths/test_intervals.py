"""The intervals, against other libraries and against the truth in simulations."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from fedsift.maths import intervals


@pytest.mark.parametrize(("hits", "count"), [(7, 13), (0, 5), (1, 1), (40, 40), (912, 1000)])
def test_a_shares_interval_is_scipys(hits, count):
    theirs = stats.binomtest(hits, count).proportion_ci(method="wilson")
    assert intervals.share(np.arange(count) < hits, np.arange(count)) == pytest.approx(theirs)


def patients(rng, count, most, mean, spread):
    """Each patient's samples are right with a chance of that patient's own."""
    units = np.repeat(np.arange(count), rng.integers(1, most + 1, count))
    chances = rng.beta(mean * spread, (1 - mean) * spread, count)
    return rng.random(len(units)) < chances[units], units


def test_the_variance_by_patient_is_that_of_statsmodels():
    from statsmodels.regression.linear_model import OLS

    hits, units = patients(np.random.default_rng(0), 25, 12, 0.7, 2)
    fitted = OLS(1.0 * hits, np.ones(len(hits))).fit(
        cov_type="cluster", cov_kwds={"groups": units}, use_t=True
    )
    deviation = (hits.var() * intervals.design_effect(1.0 * hits, units) / len(hits)) ** 0.5
    assert 2 * intervals.Z * deviation == pytest.approx(np.ptp(fitted.conf_int()))


def test_copies_of_a_sample_add_nothing():
    units = np.arange(30).repeat(10)
    assert intervals.share(units >= 0, units) == intervals.wilson(1, 30)
    assert intervals.share(units < 20, units) == pytest.approx(
        intervals.wilson(2 / 3, 30), abs=0.015
    )


def test_the_area_is_scikit_learns_and_its_interval_near_a_bootstraps():
    rng = np.random.default_rng(0)
    positive = np.arange(400) % 3 == 0
    scores = (rng.normal(size=400) + positive).round(1)
    area, interval = intervals.auc(scores, positive, np.arange(400))
    assert area == pytest.approx(roc_auc_score(positive, scores))

    def areas(one, other, axis):
        return stats.mannwhitneyu(one, other, axis=axis).statistic / (134 * 266)

    theirs = stats.bootstrap(
        (scores[positive], scores[~positive]), areas, n_resamples=2000, rng=rng
    )
    assert interval == pytest.approx(theirs.confidence_interval, abs=0.006)


def test_three_images_of_sixteen_are_within_chance():
    """By hand: (4 - 1) / 18, and 1.96 sqrt((5 / 18 - 1 / 36) / 18) = 0.231."""
    assert intervals.gain(16, 13, 10, 3) == pytest.approx((1 / 6 - 0.231, 1 / 6 + 0.231), abs=1e-3)
    assert np.ptp(intervals.gain(16, 13, 10, None)) > np.ptp(intervals.gain(16, 13, 10, 3))


def coverage(truth, interval):
    rng = np.random.default_rng(1)
    return np.mean([low <= truth <= high for low, high in (interval(rng) for _ in range(1000))])


@pytest.mark.parametrize(
    ("count", "most", "mean", "spread"),
    [(60, 1, 0.8, 2), (15, 20, 0.7, 2), (40, 10, 0.9, 1), (30, 8, 0.5, 50)],
)
def test_shares_are_covered(count, most, mean, spread):
    found = coverage(mean, lambda rng: intervals.share(*patients(rng, count, most, mean, spread)))
    assert 0.92 <= found <= 0.98


@pytest.mark.parametrize(("count", "each", "apart"), [(80, 1, 1.0), (40, 1, 1.8), (36, 8, 1.2)])
def test_areas_are_covered(count, each, apart):
    def interval(rng):
        units = np.arange(count).repeat(each)
        noise = 0.8 * rng.normal(size=count)[units] + 0.6 * rng.normal(size=len(units))
        return intervals.auc(expit(noise + apart * (units % 3 == 0)), units % 3 == 0, units)[1]

    assert 0.93 <= coverage(stats.norm.cdf(apart / 2**0.5), interval) <= 0.985


@pytest.mark.parametrize("count", [20, 200])
def test_gains_are_covered(count):
    def interval(rng):
        both, gained, lost, _ = rng.multinomial(count, [0.6, 0.2, 0.1, 0.1])
        return intervals.gain(count, both + gained, both + lost, gained)

    assert 0.93 <= coverage(0.1, interval) <= 0.985
