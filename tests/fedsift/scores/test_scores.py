"""The figures of a report, against scikit-learn, statsmodels and simulation."""

import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit, ndtr
from sklearn.metrics import brier_score_loss, roc_auc_score

from fedsift.maths import intervals, metrics
from fedsift.scores import risk
from fedsift.scores.measures import Answers, OfNumber, OfRisk
from fedsift.scores.subgroups import Subgroup, memberships


def risks(seed, n, slope=1.0):
    rng = np.random.default_rng(seed)
    predicted = expit(rng.normal(-2, 1.3, n))
    return rng.random(n) < expit(slope * logit(predicted)), predicted


def two(column):
    return np.c_[1 - column, column]


def test_a_risks_figures_are_the_usual_ones():
    happened, predicted = risks(0, 3000)
    measures, patients = OfRisk(event=1), np.arange(3000)
    figures = measures.figures(
        measures.sums(Answers(two(happened), two(predicted), None, patients))
    )
    auc = figures["auc"]
    assert auc["value"] == pytest.approx(roc_auc_score(happened, predicted))
    assert (auc["low"], auc["high"]) == pytest.approx(
        intervals.auc(predicted, happened, patients)[1], abs=1e-3
    )
    assert figures["brier"]["value"] == pytest.approx(brier_score_loss(happened, predicted))
    assert figures["observed_over_expected"]["value"] == pytest.approx(
        happened.sum() / predicted.sum()
    )


def test_binned_risks_give_the_slope_the_area_and_the_net_benefit():
    happened, predicted = risks(1, 5000, slope=0.6)
    counts = metrics.histograms(two(happened), two(predicted))[1]
    oracle = sm.Logit(happened, sm.add_constant(logit(predicted))).fit(disp=0)
    slope = risk.calibration_slope(counts, 1)
    assert [slope["low"], slope["high"]] == pytest.approx(oracle.conf_int()[1], abs=0.015)
    assert risk.area(counts, 1)[0] == pytest.approx(roc_auc_score(happened, predicted), abs=0.004)
    for threshold, benefit, _ in risk.curves(counts, 1)["decision"]:
        treated = predicted > threshold
        odds = threshold / (1 - threshold)
        assert benefit == pytest.approx(np.mean(treated * np.where(happened, 1, -odds)), abs=1e-3)


def test_risks_that_part_the_outcomes_have_no_slope():
    happened = np.arange(20) >= 10
    counts = metrics.histograms(two(happened), two(np.linspace(0.1, 0.9, 20)))[1]
    assert risk.calibration_slope(counts, 1) is None


def test_paired_gains_cover_the_truth_when_sites_add_up_and_patients_repeat():
    rng, covered = np.random.default_rng(0), np.zeros(2)
    truths = ndtr(1 / 2**0.5) - ndtr(1 / 2), 2**0.5 - 1
    for _ in range(300):
        sums = [0, 0]
        for _ in range(2):
            patients = np.arange(120).repeat(2)
            happened = (rng.random(120) < 0.3)[patients]
            noise, more = rng.normal(size=(2, 120))[:, patients]
            ours, rival = two(expit(happened + noise)), two(expit(happened + noise + more))
            sums[0] += OfRisk(1).sums(Answers(two(happened), ours, rival, patients))
            errors = Answers(
                np.zeros((240, 2)), np.c_[noise, noise, noise], (noise + more)[:, None], patients
            )
            sums[1] += OfNumber().sums(errors)
        gains = OfRisk(1).figures(sums[0])["gain"], OfNumber().figures(sums[1])["gain"]
        covered += [
            gain["low"] < truth < gain["high"] for gain, truth in zip(gains, truths, strict=True)
        ]
    assert (abs(covered / 300 - 0.95) < 0.03).all(), covered


@given(st.lists(st.sampled_from([0, 0, 0, 1, 1, 2, np.nan]), max_size=60))
def test_no_subgroup_is_small_nor_what_they_leave_out(levels):
    values = np.array(levels, float).reshape(-1, 1)
    groups = [Subgroup("stage", str(level), "table", 0, level, level + 1) for level in range(3)]
    members = memberships(groups, lambda _: values, np.arange(len(values)), 10)
    assert all(size == 0 or size >= 10 for size in members.sum(axis=0))
    assert not (members.any() and 0 < len(values) - members.sum() < 10)
    if min(levels.count(level) for level in range(3)) >= 10 and not np.isnan(values).any():
        assert members.sum() == len(values)
