"""`effects=true`: the pooled regression's estimates, or the reason why there are none."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from lifelines import CoxPHFitter

from client_app.complete_cases import complete_rows
from fedsift.data.columns import Column
from fedsift.data.samples import Samples
from fedsift.errors import UserError
from tests.support import trial

TERMS = ["age", "pulse", "smoker", "stage == b", "stage == c"]


def effects(tables, task, **settings):
    done = trial.study(tables, task, effects=True, **settings)
    return pd.read_csv(done.out / "effects.csv", index_col="term"), done.summary["effects"]


def oracle(rows, task):
    """(terms, 4): the estimate, its interval and p."""
    rows = rows.assign(b=1 * (rows.stage == "b"), c=1 * (rows.stage == "c"))
    names = ["age", "pulse", "smoker", "b", "c"]
    if task == "survival":
        fit = CoxPHFitter().fit(
            rows[[*names, "days", "event", "site"]], "days", "event", strata="site"
        )
        return fit.summary[
            ["exp(coef)", "exp(coef) lower 95%", "exp(coef) upper 95%", "p"]
        ].to_numpy()
    formula = f"~ {' + '.join(names)} + site"
    if task == "regression":
        fit = smf.ols(f"stay {formula}", rows).fit()
        return np.c_[fit.params[names], fit.conf_int().loc[names], fit.pvalues[names]]
    fit = smf.logit(f"died {formula}", rows).fit(disp=0)
    return np.c_[np.exp(np.c_[fit.params[names], fit.conf_int().loc[names]]), fit.pvalues[names]]


def assert_equal(ours, rows, task):
    expected = oracle(rows, task)
    assert [*ours.index] == TERMS
    assert ours.to_numpy()[:, :3] == pytest.approx(expected[:, :3], rel=2e-4)
    assert ours.p.to_numpy() == pytest.approx(expected[:, 3], rel=5e-3, abs=1e-9)


@pytest.mark.parametrize("task", trial.TASKS)
@pytest.mark.parametrize("secure_sum", [False, True])
def test_they_are_those_of_the_pooled_rows(task, secure_sum):
    tables = trial.sites()
    assert_equal(effects(tables, task, secure_sum=secure_sum)[0], trial.pooled(tables), task)


def test_marked_test_rows_incomplete_rows_and_a_site_without_events_are_left_out():
    tables = trial.split(trial.sites(3))
    tables["s0"].loc[:59, "pulse"] = np.nan
    tables["s2"]["died"] = 0
    ours, entry = effects(tables, "classification")
    rows = trial.pooled(tables).query("split == 'train' and site != 's2'").dropna()
    assert_equal(ours, rows, "classification")
    assert f"{len(rows)} complete rows at 2 sites" in entry["notes"][0]
    assert "It leaves out s2." in " ".join(entry["notes"])


def test_a_site_with_far_higher_values_counts_as_recorded_and_withheld_rows_are_counted():
    tables = {name: table.assign(split="train") for name, table in trial.sites().items()}
    tables["s2"]["pulse"] *= 9
    tables["s0"].loc[:2, "stage"] = "rare"
    ours, entry = effects(tables, "regression")
    assert ours.estimate["pulse"] == pytest.approx(
        oracle(trial.pooled(tables), "regression")[1, 0], abs=2e-5
    )
    assert "withheld 5 more complete rows" in entry["notes"][1]
    assert "At 1 site a column seems to be in other units" in entry["notes"][2]


@pytest.mark.parametrize("task", ["regression", "survival"])
def test_small_sites_still_share_a_model_or_are_told_that_they_cannot(task):
    done = trial.study(trial.sites(3, 200), task, effects=True)
    assert all(term["estimate"] for term in done.summary["effects"]["terms"])
    assert (done.out / "model").exists()
    done = trial.study(trial.sites(3, 30), task, effects=True)
    assert "no shared model" in done.summary["notes"][0]["note"]


@pytest.mark.parametrize(("task", "label"), [("classification", "died"), ("survival", "event")])
def test_separation_and_collinear_columns_get_a_reason_and_no_number(task, label):
    tables = trial.sites(2, 900)
    for index, table in enumerate(tables.values()):
        table["spared"] = 1 * ((table[label] == 0) & (np.arange(900) % 5 == 0))
        table["pulse_per_hour"], table["teaching"] = 60 * table.pulse, index
    ours, entry = effects(tables, task)
    notes = {term["term"]: term["note"] for term in entry["terms"] if term["note"]}
    assert ours.loc[[*notes]].isna().all(axis=None)
    assert "separation" in notes.pop("spared")
    assert "does not vary within any site" in notes.pop("teaching")
    assert {term: "collinear" in note for term, note in notes.items()} == {
        "pulse": True,
        "pulse_per_hour": True,
    }
    # In the limit, the rows that are spared count for nothing.
    limit = oracle(trial.pooled(tables).query("spared == 0"), task)
    assert ours.loc["age"].to_numpy()[:3] == pytest.approx(limit[0, :3], rel=1e-3)


def test_columns_that_together_separate_the_outcome_leave_no_estimate():
    tables = trial.sites(2)
    for table in tables.values():
        table["died"] = 1 * (table.age + table.pulse > 140)
    ours, entry = effects(tables, "classification")
    assert ours.isna().all(axis=None)
    assert all("separat" in term["note"] for term in entry["terms"])


def test_the_event_may_be_named_and_three_classes_are_refused():
    tables = trial.sites(2, 300)
    for table in tables.values():
        table["died"] = np.where(table.died == 1, "gone", "home")
    assert effects(tables, "classification", event="Gone")[0].estimate["age"] > 1.03
    with pytest.raises(UserError, match="odds ratios for two classes, and here are a, b, c"):
        effects(tables, "classification", label_column="stage", ignore="stay,days,event,died")


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.integers(8, 70), st.floats(0, 0.2))
def test_complete_rows_differ_from_all_rows_by_none_or_five_of_a_class(seed, count, rare):
    rng = np.random.default_rng(seed)
    values = np.c_[rng.normal(size=count), rng.random(count) < rare].astype("f4")
    values[rng.random(count) < rare / 2, 0] = np.nan
    labels = [(label,) for label in rng.choice(["0", "1"], count)]
    samples = Samples("", [""] * count, labels, {"table": Column("table", values, ["x", "flag"])})
    rows = complete_rows(samples, "table", 5)
    targets = samples.targets(samples.classes)
    for kept, all_of_class in zip(targets[rows].sum(axis=0), targets.sum(axis=0), strict=True):
        assert kept == 0 or (kept >= 5 and not 0 < all_of_class - kept < 5)
    assert not np.isnan(values[rows]).any()
    assert not 0 < values[rows, 1].sum() < 5
