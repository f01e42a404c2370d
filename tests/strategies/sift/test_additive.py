"""A table's additive model: what it finds in each way of running, and what is sent."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import given
from hypothesis import strategies as st

import fedsift
from fedsift import protocol
from fedsift.config.settings import Settings
from fedsift.data.federation import open_federation
from fedsift.maths.labelling import ONE_LABEL
from fedsift.models.additive import AdditiveTerms
from fedsift.schema import frame
from fedsift.storage.models import open_model
from strategies.maths.links import ClassLink
from strategies.sift import config
from strategies.sift.estimators.additive import Design
from strategies.sift.estimators.descent import Descent
from tests.support.data import waves
from tests.support.patients import patients, risk, write_patients
from tests.support.runs import cli, meddling, run
from tests.support.visits import Fleet

FRESH = patients(99, 6000)


def hospitals(count=4, n=900):
    return [patients(seed, n) for seed in range(count)]


def risks(model, table=FRESH):
    return fedsift.load(model).predict(table.drop(columns="label")).probabilities[:, 1]


def excess_loss(model):
    """Over that of the true risks, in expectation. With no column's help it is 0.11."""
    true, found = risk(FRESH), risks(model)
    return np.mean(true * np.log(true / found) + (1 - true) * np.log((1 - true) / (1 - found)))


@pytest.mark.parametrize("masked, classes", [(False, 2), (True, 2), (False, 3)])
def test_without_penalties_it_is_statsmodels_fit_of_the_pooled_rows(monkeypatch, masked, classes):
    tuned = {"USUAL_PENALTY": 1e-3, "LEAST_PENALTY": 1e-6, "LEAST_GAIN": 1e-9}
    tuned |= {"INTERCEPT_PENALTY": 1e9, "PLANS": (config.Plan(10, (-0.67, 0.0, 0.67), 30),)}
    for name, value in tuned.items():
        monkeypatch.setattr(config, name, value)
    for folder in ("estimators", "statistics"):  # it settles long before its thirty gradients
        monkeypatch.setattr(f"strategies.sift.{folder}.additive.numbers_for_model", lambda *_: 1e9)
    monkeypatch.setattr(Descent, "_by_evidence", lambda *_: None)
    tables = [table.drop(columns="ward") for table in hospitals(3)]
    for table in tables:
        table["label"] += (classes - 2) * (table.age + 30 * np.sin(table.index) > 70)
    data = write_patients("data", tables)
    model = open_model(run(data, rounds=0, secure_sum=masked).out / "model")

    terms, ours = model.origin.additive["table"].chain.layers
    sites, _ = open_federation(Settings(data=str(data))).check()
    inputs = [model.inputs(site.take(site.train_rows)) for site in sites.values()]
    matrix = sm.add_constant(np.vstack([terms.apply(site.cells("table")) for site in inputs]))
    labels = np.concatenate([site.targets.argmax(axis=1) for site in inputs])
    theirs = sm.MNLogit(labels, matrix.astype("f8")).fit(disp=False)
    assert matrix.shape[1] == 1 + 4 + 1 + 3 * 3
    assert ours.weight[:, 1:] - ours.weight[:, :1] == pytest.approx(theirs.params[1:], abs=0.01)


@pytest.mark.parametrize("level", [{}, {"secure-sum": True}])
def test_risks_are_near_the_true_ones_and_mean_what_they_say(level, capsys):
    tables = hospitals()
    tables[3] = tables[3].drop(columns="smoker")
    done = run(write_patients("data", tables), level, rounds="auto")
    assert done.summary["rounds"] == 0
    assert done.summary["log_loss"] < done.summary["alone_log_loss"]
    for model in (done.out / "model", done.out / "sites/s0/model"):
        assert excess_loss(model) < 0.008
        found, old = risks(model), FRESH.age > 75
        assert risk(FRESH).sum() / found.sum() == pytest.approx(1, abs=0.1)
        assert risk(FRESH)[old].sum() / found[old].sum() == pytest.approx(1, abs=0.1)
        assert cli(capsys, "export", model, "model.onnx")[0] == 0  # it compares the answers

    assert cli(capsys, "adapt", done.out / "model", "data/s1", "--out", "adapted")[0] == 0
    assert excess_loss("adapted") < 0.008


def test_without_the_additive_model_they_are_not(monkeypatch):
    monkeypatch.setattr(config, "MOST_TERMS", 0)
    assert excess_loss(run(write_patients("data", hospitals()), rounds=0).out / "model") > 0.016


def test_visitors_come_to_the_same_risks_and_keep_them_when_the_frame_is_replaced():
    fleet = Fleet(write_patients("data", hospitals(5, 1000)))
    fleet.visit("s0", "s1", "s2", "s3", "s4")
    in_use = fleet.federation.state.frames["table"][0].id
    assert excess_loss(fleet.out / "model") < 0.01
    for name in ("s0", "s1", "s2", "s3"):
        fleet.visit(name)
        assert excess_loss(fleet.out / "model") < 0.01
    assert fleet.federation.state.frames["table"][0].id != in_use
    assert [type(request) for request in fleet.visit("s3")] == [protocol.Describe, protocol.Notice]


@pytest.mark.parametrize("epsilon, trust", [(0.5, (0, 0.2)), (200, (0.8, 1))])
def test_under_noise_it_is_trusted_as_far_as_the_noise_allows(epsilon, trust):
    done = run(write_patients("data", hospitals()), rounds=0, epsilon=epsilon, secure_sum=True)
    additive = open_model(done.out / "model").origin.additive["table"]
    assert trust[0] < additive.trust < trust[1]
    assert done.summary["privacy"]["epsilon"] == pytest.approx(epsilon)
    if epsilon > 1:
        assert additive.chain.layers[1].weight[0] @ [-1, 1] == pytest.approx(0.8, abs=0.2)  # age


def test_the_order_of_rows_changes_no_probability():
    """Neither at small sites, whose trees count, nor which rows are held out."""
    tables = [patients(0, 700), patients(1, 700), patients(2, 60)]
    sorted_by_age = [table.sort_values("age") for table in tables]
    first = run(write_patients("as-drawn", tables), rounds=0)
    second = run(write_patients("sorted", sorted_by_age), rounds=0)
    for model in ("model", "sites/s0/model", "sites/s2/model"):
        assert risks(first.out / model) == pytest.approx(risks(second.out / model), abs=1e-4)
    assert first.summary["alone_log_loss"] == pytest.approx(second.summary["alone_log_loss"], 1e-3)


def test_it_serves_several_labels_beside_a_signal(tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "data").mkdir()
    for site in "abc":
        table, moves = rng.normal(size=(1000, 3)), rng.integers(0, 2, 1000)
        labels = np.c_[abs(table[:, 0]) > 1, moves > 0]
        np.savez(tmp_path / f"data/{site}.npz", lab=table, acc=waves(rng, moves), label=labels)
    done = run("data", rounds=0)
    assert done.summary["accuracy"] > 0.93
    shared = fedsift.load(done.out / "model").predict("data/c.npz").probabilities
    assert np.mean((shared > 0.5) == labels) > 0.95  # no line can tell the first label


def test_a_site_with_few_rows_sends_nothing_for_it_and_gets_it():
    data = write_patients("data", [*hospitals(4), patients(7, 40)])
    sent = []

    def listen(request, answer):
        if isinstance(request, protocol.Compute):
            sent.append(protocol.Summand.unpack(answer()).vector)
        return answer()

    done = run(data, rounds=0, grid=meddling(listen, only=4))
    assert len(sent) > 2 and not any(map(any, sent))
    assert excess_loss(done.out / "sites/s4/model") < 0.015


def test_a_budget_goes_to_the_sums_first():
    done = run(write_patients("data", hospitals()), rounds=0, budget_up="9.2kB", budget_down="6kB")
    assert not done.troubles and not done.summary["left_out"]
    assert max(site["bytes_up"] for site in done.summary["sites"].values()) <= 8500
    assert excess_loss(done.out / "sites/s0/model") < 0.07


@given(st.integers(0, 10**6), st.integers(5, 60))
def test_no_term_that_is_summed_singles_out_a_few_rows(seed, rows):
    rng, fewest = np.random.default_rng(seed), 3
    cells = np.c_[rng.normal(size=rows), rng.random(rows) < 0.05, rng.exponential(size=rows) - 1]
    cells[rng.random(cells.shape) < 0.04] = np.nan
    names = ["a", "b", "c"]
    scale = frame.moments(np.r_[np.full((1, 3), np.nan), rng.normal(size=(99, 3))])
    design = Design(
        AdditiveTerms.of(names, scale, (-1.0, 0.0, 1.0)), names, ClassLink(ONE_LABEL, 2), 1
    )
    matrix = design.blurred(cells, np.arange(len(cells)), fewest)
    for term in matrix.T:
        assert not 0 < rows - pd.Series(term).value_counts().max() < fewest
    for column in range(3):
        is_bent = matrix[:, design.straight + 3 * column].any()
        assert not (is_bent and 0 < (matrix[:, 1 + column] > 1).sum() < fewest)


def test_no_difference_of_two_gaps_singles_out_a_row():
    cells = np.random.default_rng(0).normal(size=(200, 3))
    cells[:20, :2] = cells[50, 1] = np.nan
    names = ["systolic", "diastolic", "age"]
    design = Design(
        AdditiveTerms.of(names, frame.moments(cells), ()), names, ClassLink(ONE_LABEL, 2), 1
    )
    for fewest, differing in ((1, 1), (3, 0)):
        *_, first_gaps, second_gaps = design.blurred(cells, np.arange(len(cells)), fewest).T
        assert (first_gaps != second_gaps).sum() == differing and first_gaps.sum() == 20
