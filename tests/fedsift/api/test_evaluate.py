"""`evaluate`, thresholds and prevalence, and reports that do not flatter."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

import fedsift
from fedsift.common import files
from fedsift.errors import UserError
from fedsift.maths import intervals
from fedsift.report.site import site_answer
from tests.support.data import write_signals, write_site
from tests.support.runs import cli, run
from tests.support.sheets import save, ward, wards

pytestmark = pytest.mark.usefixtures("narrow")


@pytest.fixture
def model():
    return run(wards(a=ward(0), b=ward(1)), rounds=0).out / "sites/a/model"


def evaluated(capsys, *arguments):
    status, out, err = cli(capsys, "evaluate", *arguments, "--json")
    assert status == 0, err
    return json.loads(out)


def test_the_scores_are_scikit_learns(capsys, model):
    new = ward(5, 200).drop(columns="split")
    found, answers = (
        evaluated(capsys, model, save("new.csv", new)),
        fedsift.load(model).predict(new),
    )
    septic, true = found["classes"]["septic"], new.label == "septic"
    given, scores = np.array(answers.labels) == "septic", answers.probabilities[:, 0]
    assert found["accuracy"] == metrics.accuracy_score(true, given) < 1
    assert found["interval"] == list(intervals.wilson(found["accuracy"], 200))
    assert [
        septic[key] for key in ("sensitivity", "specificity", "precision", "auc")
    ] == pytest.approx(
        [
            metrics.recall_score(true, given),
            metrics.recall_score(~true, ~given),
            metrics.precision_score(true, given),
            metrics.roc_auc_score(true, scores),
        ]
    )
    assert found["calibration"]["brier"] == pytest.approx(metrics.brier_score_loss(true, scores))
    assert sum(each["answers"] for each in found["calibration"]["bins"]) == 200
    assert found["groups"] is None and "flatter" in found["notes"][-1]
    assert f"{100 * septic['auc']:.1f} (" in cli(capsys, "evaluate", model, "new.csv")[1]


def test_only_held_out_samples_are_scored_and_patients_widen_the_intervals(capsys, model):
    own = files.read_json(model.parent / "results.json")
    found = evaluated(capsys, model, "wards/a")
    assert (found["samples"], found["accuracy"]) == (own["n_test"], own["accuracy"])
    once = ward(5, 60).drop(columns="split").assign(group=np.arange(60))
    copied = once.loc[once.index.repeat(5)]
    few, many = (evaluated(capsys, model, save("new.csv", each)) for each in (once, copied))
    assert many["interval"] == pytest.approx(few["interval"], abs=0.01)
    assert many["groups"]["samples"] == 60 and many["groups"]["interval"] == few["interval"]
    copied.iloc[0, 0] = "septic"
    assert evaluated(capsys, model, save("new.csv", copied))["groups"]["mixed"] == 1
    assert "1 groups have samples of several" in cli(capsys, "evaluate", model, "new.csv")[1]
    for table, message in [
        (once.drop(columns="label"), "no labelled"),
        (once.assign(label="septik"), "only septic, stable"),
    ]:
        assert message in cli(capsys, "evaluate", model, save("new.csv", table))[2]


def test_a_threshold_reaches_its_sensitivity_in_predict(capsys, model):
    new = save("new.csv", ward(5, 200).drop(columns="split"))
    cut = evaluated(capsys, model, new, "--sensitivity", "99%")["classes"]["septic"]["threshold"]
    rows = cli(capsys, "predict", model, new, "--threshold", f"septic={cut['value']}")[1].split()[
        1:
    ]
    given = np.array([row.split(",")[1] == "septic" for row in rows])
    assert given[1::2].mean() == cut["sensitivity"] == 0.99
    assert 1 - given[::2].mean() == pytest.approx(cut["specificity"])
    strict = fedsift.load(model).predict(new, threshold={"septic": 0.9})
    assert [each == "septic" for each in strict.labels] == list(strict.probabilities[:, 0] >= 0.9)
    for wrong, message in [
        ("sepsis=0.1", "Did you mean 'septic'"),
        ("septic=7", "no share"),
        ("0.1", "no class"),
    ]:
        assert message in cli(capsys, "predict", model, new, "--threshold", wrong)[2]


@pytest.mark.parametrize("strategy", ["sift", "fedavg"])
def test_a_prevalence_moves_the_odds_by_bayes_rule(strategy):
    done = run(wards(a=ward(0), b=ward(1)), strategy=strategy)
    model = fedsift.load(done.out / "sites/a/model")
    usual, rare = (
        model.predict("wards/b", prevalence=each).probabilities for each in ({}, {"septic": 0.1})
    )
    assert rare[:, 0] / rare[:, 1] == pytest.approx(usual[:, 0] / usual[:, 1] / 9, rel=1e-4)
    with pytest.raises(UserError, match=r"add up to 0\.4"):
        model.predict("wards/b", prevalence={"septic": 0.2, "stable": 0.2})
    if strategy == "fedavg":
        with pytest.raises(UserError, match="does not know how common"):
            fedsift.load(done.out / "model").predict("wards/b", prevalence={"septic": 0.1})


def test_several_labels_are_scored_and_thresholded_one_by_one(capsys):
    labels = np.random.default_rng(0).random((45, 3)) < 0.5
    folder = run(write_signals(Path("data"), 2, label=labels), rounds=0).out / "sites/s0/model"
    write_site(Path("new.npz"), 7, label=labels)
    model, found = fedsift.load(folder), evaluated(capsys, folder, "new.npz")
    scores = model.predict("new.npz").probabilities
    areas = [each["auc"] for each in found["classes"].values()]
    assert areas == pytest.approx(metrics.roc_auc_score(labels, scores, average=None))
    assert all("1" in each for each in model.predict("new.npz", threshold={"1": 0}).labels)
    rare = model.predict("new.npz", prevalence={"1": 0.01}).probabilities
    assert rare[:, [0, 2]] == pytest.approx(scores[:, [0, 2]], abs=1e-5)
    assert (rare[:, 1] < scores[:, 1]).all()


def test_a_headline_names_chance_and_a_class_that_is_missed():
    site = {
        "accuracy": 20 / 26,
        "alone_accuracy": 17 / 26,
        "n_test": 26,
        "classes": ["benign", "cancer"],
    }
    said = site_answer(site | {"confusion": [[13, 0], [6, 7]]})
    assert "within chance" in said and "'cancer' is often missed: 7 of 13 are found" in said
    assert "mostly missed" in site_answer(site | {"confusion": [[13, 0], [7, 6]]})
    clear = site | {"n_test": 2600, "confusion": [[1000, 300], [300, 1000]]}
    assert not re.search("chance|missed", site_answer(clear))


def test_both_reports_and_the_card_show_a_missed_class(capsys):
    def table(seed):
        found = ward(seed, 100)
        found.loc[::10, "label"] = "<b>`rare`"
        return found

    done = run(wards(a=table(0), b=table(1)), rounds=0)
    store = done.out / "sites/a"
    for page in ((done.out / "report.html").read_text(), (store / "report.html").read_text()):
        headline = re.search("<h1>(.*)</h1>", page)[1]
        assert "within chance" in headline and "mostly missed: 0 of" in headline
        assert "Each class's recall" in page and "<b>`" not in page
    own = files.read_json(store / "results.json")["gain_interval"]
    assert done.summary["sites"]["a"]["gain_interval"] == own and own[0] < 0 < own[1]
    card = (store / "model/model-card.md").read_text()
    assert "`<b>'rare'` (7)" in card and "\\<b\\>\\`rare\\`' is mostly missed" in card
    assert "`lactate`, `weight`" in card
    assert "shared model of 2 sites" in (done.out / "model/model-card.md").read_text()
