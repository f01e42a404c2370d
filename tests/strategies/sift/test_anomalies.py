"""`task=anomaly`: the rate of false alarms, borrowing from the fleet, and what is said of each."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import fedsift
from fedsift.models.unfamiliar.calibration import limit_factors, threshold
from tests.support.machines import SENSORS, fleet, readings, vibration
from tests.support.runs import cli
from tests.support.sheets import save
from tests.support.visits import Fleet

pytestmark = pytest.mark.usefixtures("narrow")


def scores(model, data):
    return model.predict(data).estimates["score"]


def rate(model, data):
    return np.mean(np.array(model.predict(data).labels) == "anomaly")


@pytest.fixture
def model():
    return fedsift.run(fleet(3), task="anomaly").model("m0")


@pytest.mark.parametrize(("count", "asked"), [(40, 0.01), (100, 0.01), (100, 0.05), (1000, 0.01)])
@pytest.mark.parametrize("draw", ["normal", "exponential"])
def test_a_new_score_passes_the_threshold_about_as_often_as_asked(count, asked, draw):
    sample = getattr(np.random.default_rng(0), draw)
    limits = np.array([threshold(sample(size=count), asked) for _ in range(500)])
    assert asked / 2 < np.mean(sample(size=(2000, 1)) > limits) < 2 * asked


@pytest.mark.parametrize(("asked", "masked"), [(0.01, False), (0.05, False), (0.05, True)])
def test_the_rate_of_false_alarms_is_that_asked(asked, masked):
    result = fedsift.run(fleet(), task="anomaly", false_alarms=asked, secure_sum=masked)
    rates = [rate(result.model(f"m{index}"), readings(index, 3000, seed=1)) for index in range(4)]
    assert asked / 2 < np.mean(rates) < 2 * asked
    assert result.summary["false_alarms"] < 3 * asked and result.summary["accuracy"] is None
    assert "raise an alarm" in (result.out / "report.html").read_text()


def test_windows_of_several_sensors_share_one_rate_and_a_channel_is_named():
    def sensors(machine, n=150, seed=0):
        return {"acc": vibration(machine, n, seed), "mic": vibration(machine, n, seed + 9)[..., :1]}

    data = {f"m{index}": sensors(index) for index in range(3)}
    result = fedsift.run(data, task="anomaly", false_alarms=0.05)
    rates = [rate(result.model(f"m{index}"), sensors(index, 500, seed=1)) for index in range(3)]
    assert 0.025 < np.mean(rates) < 0.1
    loose = sensors(0, 30, seed=2)
    loose["acc"][..., 1] *= 3
    assert set(result.model("m0").predict(loose).channels) == {"acc[1]"}


def test_a_new_machine_borrows_and_one_with_enough_is_not_harmed():
    def area(model, machine):
        sound, faulty = readings(machine, 500, seed=1), readings(machine, 500, seed=2)
        faulty = faulty.assign(flow=faulty.flow + 1.5)
        return roc_auc_score(np.arange(1000) >= 500, scores(model, pd.concat([sound, faulty])))

    data = fleet(5) | {f"m{index}": readings(index, 8) for index in range(5, 9)}
    data = {name: rows.assign(split="train") for name, rows in data.items()}
    together = fedsift.run(data, task="anomaly")

    def gain(machine):
        name = f"m{machine}"
        alone = fedsift.run({name: data[name]}, task="anomaly").model(name)
        return area(together.model(name), machine) - area(alone, machine)

    assert np.mean([gain(machine) for machine in range(5, 9)]) > 0.02 and gain(0) > -0.005
    new = [rate(together.model(f"m{index}"), readings(index, 2000, 1)) for index in range(5, 9)]
    assert np.mean(new) < 0.03
    assert rate(fedsift.load(together.out / "model"), readings(20, 500)) < 0.2


@pytest.mark.parametrize(
    ("column", "normal", "fault"),
    [("label", "OK", "leak"), ("anomaly", 0, 1), ("label", "", "fault")],
)
def test_labelled_faults_are_scored_and_never_trained_on(column, normal, fault):
    def labelled(shift):
        faults = readings(0, 30, seed=1)
        faults = faults.assign(flow=faults.flow + shift, **{column: fault})
        return {"m0": pd.concat([readings(0).assign(**{column: normal}), faults])}

    near, far = (fedsift.run(labelled(shift), task="anomaly") for shift in (0, 6))
    assert far.summary["faults_found"] == 1 and far.summary["auc"] > 0.99
    assert near.summary["faults_found"] < 0.2
    new = readings(0, 20, seed=5)
    assert scores(near.model("m0"), new).tolist() == scores(far.model("m0"), new).tolist()


def test_labels_that_do_not_say_what_is_normal_are_refused():
    data = {"m0": readings(0).assign(label=np.resize(["idle", "load", "jam"], 400))}
    with pytest.raises(fedsift.UserError, match="none says that it is normal"):
        fedsift.run(data, task="anomaly")
    summary = fedsift.run(data, task="anomaly", normal="idle,load").summary
    assert summary["sites"]["m0"]["n_train"] in range(210, 218)


@pytest.mark.parametrize(
    ("settings", "cause"), [({"epsilon": 3}, "epsilon"), ({"strategy": "fedavg"}, "take sift")]
)
def test_what_cannot_detect_anomalies_is_refused(settings, cause):
    with pytest.raises(fedsift.UserError, match=cause):
        fedsift.run(fleet(2, 50), task="anomaly", **settings)


def test_the_channel_that_is_off_is_named_and_a_gap_is_no_fault(model):
    sound = readings(0, 100, seed=1)
    for sensor in SENSORS:
        for shift in (7, -900):
            found = model.predict(sound.assign(**{sensor: sound[sensor] + shift}))
            assert found.channels.count(sensor) >= 95
    assert rate(model, sound.assign(temperature=np.nan)) < 0.05


def test_slow_drift_is_told_from_a_fault(model):
    rows, time = readings(0, 1500, seed=1), np.arange(1500)
    rows["temperature"] += time / 120
    rows["pressure"] += 6 * ((time >= 1200) & (time < 1400))
    batches = [model.predict(rows[start : start + 100]) for start in range(0, 1500, 100)]
    causes = np.concatenate([batch.causes for batch in batches])
    assert np.mean(causes[800:1200] == "drift") > 0.9 and np.mean(causes[1400:] == "drift") > 0.9
    assert np.mean(causes[1200:1400] == "fault") > 0.98
    assert set(batches[9].channels) <= {"temperature", ""}


def test_the_commands(capsys):
    out, rows = fedsift.run(fleet(2), task="anomaly").out, readings(7, 300)
    rows["anomaly"] = (np.arange(300) >= 260).astype(int)
    rows["flow"] += 8 * rows.anomaly
    save("new.csv", rows)
    assert "260 normal samples" in cli(capsys, "adapt", out / "model", "new.csv", "--out", "new")[1]

    _, text, err = cli(capsys, "predict", "new", "new.csv")
    answers = pd.read_csv(io.StringIO(text))
    assert [*answers] == ["sample", "prediction", "score"] and "'flow' has jumped" in err
    assert answers.prediction.eq("anomaly").equals(answers.score > 1)
    explained = pd.read_csv(io.StringIO(cli(capsys, "explain", "new", "new.csv")[1]))
    assert {*explained.channel[260:], *explained.cause[260:]} == {"flow", "fault"}
    assert "faults found" in cli(capsys, "evaluate", "new", "new.csv")[1].lower()
    events = cli(capsys, "predict", "new", "new.csv", "--events")[1].split()
    assert events == ["start,end,prediction", "0,259,normal", "260,299,anomaly"]
    validated = fedsift.run({"a": rows}, task="anomaly", validate="new").summary
    assert validated["faults_found"] == 1


def test_machines_may_visit_in_turn():
    for name, rows in (fleet(3) | {"m3": readings(3, 4)}).items():
        save(f"data/{name}/samples.csv", rows)
    standing = Fleet(Path("data"), task="anomaly", false_alarms=0.05)
    standing.visit("m0", "m1", "m2", "m0", "m3")
    assert 0.02 < rate(standing.model("m0"), readings(0, 2000, seed=1)) < 0.1
    new = readings(3, 500, seed=1)
    assert rate(standing.model("m3"), new) < 0.2
    assert rate(standing.model("m3"), new.assign(flow=new.flow + 10)) > 0.9
    assert standing.summary["false_alarms"] < 0.15


@pytest.mark.parametrize("usual", [0.0, 1.0])
def test_a_glitch_in_one_modality_leaves_the_limit_of_another(usual):
    ordinary = np.random.default_rng(0).chisquare(20, 40) / 20
    glitched = np.r_[usual * ordinary[1:], 1e30]
    alone = limit_factors({"acc": ordinary}, 0.01)["acc"]
    beside = limit_factors({"acc": ordinary, "lab": glitched}, 0.01)
    assert alone <= beside["acc"] < 1.3 * alone
    assert np.isfinite(np.float32(beside["lab"]))
