"""Cox's likelihood, concordance and life tables, against lifelines and by brute force."""

from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.utils import concordance_index

from fedsift.maths import concordance, cox, life_table
from tests.support import trial


def test_the_likelihood_its_hessian_and_the_baseline_are_lifelines():
    table = trial.site(0, 200)[["age", "smoker", "days", "event"]]
    oracle = CoxPHFitter().fit(table, "days", "event", fit_options={"precision": 1e-12})
    matrix = (table - table.mean())[["age", "smoker"]].to_numpy()
    scores, times, events = matrix @ oracle.params_.to_numpy(), *table.to_numpy()[:, 2:].T
    ours = cox.PartialLikelihood(scores, times, events)
    assert -ours.losses.sum() == pytest.approx(oracle.log_likelihood_)
    assert matrix.T @ (ours.expected - events) == pytest.approx(0, abs=1e-3)
    assert np.linalg.inv(ours.information(matrix)) == pytest.approx(
        oracle.variance_matrix_.values, rel=1e-4
    )
    baseline = oracle.baseline_cumulative_hazard_.iloc[:, 0]
    hazards = cox.cumulative_hazard(scores, times, events, baseline.index.to_numpy())
    assert hazards == pytest.approx(baseline.to_numpy())


@given(
    st.lists(
        st.tuples(st.integers(0, 9), st.integers(0, 5), st.booleans()), min_size=1, max_size=25
    )
)
def test_each_samples_pairs_are_those_that_brute_force_counts(rows):
    risks, times, events = np.array(rows).T
    is_sooner = (times[:, None] < times) | ((times[:, None] == times) & (events == 0))
    is_pair = (events[:, None] == 1) & is_sooner
    in_order = is_pair * (np.sign(risks[:, None] - risks) + 1) / 2
    pairs, ordered = concordance.pairs(risks, times, events)
    assert pairs.tolist() == (is_pair.sum(axis=0) + is_pair.sum(axis=1)).tolist()
    assert ordered.tolist() == (in_order.sum(axis=0) + in_order.sum(axis=1)).tolist()
    if is_pair.any():
        assert ordered.sum() / pairs.sum() == pytest.approx(
            concordance_index(times, -risks, events)
        )


def test_the_coarse_curve_is_near_kaplan_and_meiers():
    table = trial.site(1, 2000)
    truth, times = (
        table[["days", "event"]].to_numpy(),
        life_table.grid(table.days.mean(), table.days.std()),
    )
    counts = life_table.table(truth, np.ones(2000), times, np.arange(2000), 5)
    at, _, survival, low, high = np.transpose(life_table.kaplan_meier(counts, times))
    oracle = KaplanMeierFitter().fit(table.days, table.event)
    assert at[-1] == 350
    assert survival == pytest.approx(oracle.predict(at).to_numpy(), abs=0.012)
    assert [low[-1], high[-1]] == pytest.approx(
        oracle.confidence_interval_.iloc[-1].tolist(), abs=0.012
    )


@given(st.lists(st.tuples(st.integers(1, 120), st.booleans()), min_size=1, max_size=60))
def test_a_life_table_has_no_small_cell(rows):
    """Each run of equal cells has five patients, or else all of its kind."""
    truth, count = np.array(rows, float), len(rows)
    counts = life_table.table(truth, np.ones(count), np.arange(0, 101, 10.0), np.arange(count), 5)
    assert counts.sum() <= count + 1e-9
    for side in counts:
        runs = [sum(cells) for cell, cells in groupby(side.round(9)) if cell]
        assert len(runs) == 1 or min(runs, default=5) > 4.999
