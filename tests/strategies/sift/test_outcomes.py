"""Regression and survival: what their models find, and what is said of them."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lifelines.utils import concordance_index

import fedsift
from client_app.home import deployed_home
from client_app.terms import check_terms
from fedsift import protocol
from fedsift.errors import UserError
from fedsift.storage.models import open_model, save_model
from server_app.catalogue import configure
from tests.support import trial
from tests.support.patients import write_patients
from tests.support.runs import cli, meddling, run

FRESH = trial.site(99, 4000)
TABLES = trial.split(trial.sites(3, 450))
TESTS = {name: table.query("split == 'test'") for name, table in TABLES.items()}


@pytest.fixture(scope="module")
def studies(tmp_path_factory):
    out = tmp_path_factory.mktemp("studies")
    return {
        task: trial.study(TABLES, task, out=out / task, subgroups="smoker,age:65")
        for task in trial.TASKS
    }


def rmse(errors):
    return np.sqrt(np.mean(np.square(errors)))


def printed(capsys, *arguments):
    status, out, err = cli(capsys, *arguments)
    assert status == 0, err
    return pd.read_csv(io.StringIO(out))


def test_a_number_is_predicted_with_intervals_that_hold_nine_in_ten(studies, capsys):
    done = studies["regression"]
    FRESH[trial.INPUTS].to_csv("fresh.csv", index=False)
    for model, most in ((done.out / "sites/s1/model", 0.93), (done.out / "model", 0.94)):
        answers = printed(capsys, "predict", model, "fresh.csv")
        assert [*answers] == ["sample", "prediction", "low", "high"]
        assert rmse(answers.prediction - 2 * trial.score(FRESH)) < 0.2
        assert 0.87 < FRESH.stay.between(answers.low, answers.high).mean() < most

    errors = [
        done.model(name).predict(rows).estimates["prediction"] - rows.stay
        for name, rows in TESTS.items()
    ]
    assert done.summary["rmse"] == pytest.approx(rmse(np.concatenate(errors)))
    assert done.summary["rmse"] < done.summary["alone_rmse"] < 1.15


def test_amounts_that_multiply_are_found_to_and_get_wider_intervals_when_large():
    def costs(table, seed):
        noise = np.random.default_rng(seed).gamma(8, 1 / 8, len(table))
        return table.assign(stay=(1e6 * np.exp(0.7 * trial.score(table)) * noise).round())

    tables = {name: costs(table, 0) for name, table in trial.sites(3, 400).items()}
    done = trial.study(tables, "regression", secure_sum=True)
    assert {curve["measure"] for curve in done.summary["curves"]} == {"ratio of the label"}
    answers, truth = (
        done.model("s1").predict(FRESH).estimates,
        1e6 * np.exp(0.7 * trial.score(FRESH)),
    )
    assert np.median(abs(answers["prediction"] / truth - 1)) < 0.1
    widths = answers["high"] - answers["low"]
    assert widths[truth > 3e6].mean() > 2 * widths[truth < 1e6].mean()
    assert 0.85 < costs(FRESH, 1).stay.between(answers["low"], answers["high"]).mean() < 0.95


def test_survival_at_a_time_follows_each_sites_own_baseline(studies, capsys):
    done = studies["survival"]
    FRESH[trial.INPUTS].to_csv("fresh.csv", index=False)
    for model, level in (("sites/s0/model", -0.4), ("sites/s2/model", 0.4), ("model", 0)):
        answers = printed(capsys, "predict", done.out / model, "fresh.csv", "--at", 70, "--at", 350)
        assert [*answers] == ["sample", "risk", "survival_70", "survival_350"]
        assert np.corrcoef(answers.risk, trial.score(FRESH))[0, 1] > 0.97
        for time in (70, 350):
            truth = np.exp(-time * trial.hazard(FRESH, level))
            assert abs(answers[f"survival_{time}"] - truth).mean() < 0.06
    status, _, err = cli(capsys, "predict", done.out / "model", "fresh.csv", "--at", 3650)
    assert (status, "follow-up is from 0 to" in err) == (2, True)

    rows = TESTS["s1"]
    risks = done.model("s1").predict(rows).estimates["risk"]
    expected = concordance_index(rows.days, -risks, rows.event)
    assert done.summary["sites"]["s1"]["concordance"] == pytest.approx(expected)
    assert 0.65 < done.summary["alone_concordance"] < done.summary["concordance"] + 0.02


@pytest.mark.parametrize(("task", "score"), [("regression", "rmse"), ("survival", "concordance")])
def test_a_secure_sum_gives_the_same_scores_and_tells_of_no_site(studies, task, score):
    owners = [
        {"data": str(path), "store": f"stores/{path.name}"}
        for path in sorted(write_patients("data", TABLES.values()).iterdir())
    ]
    settings = {key: value for key, value in trial.TASKS[task].items() if key != "task"}
    owners = [
        owner | {key.replace("_", "-"): value for key, value in settings.items()}
        for owner in owners
    ]
    summary = run(
        "data",
        rounds=0,
        secure_sum=True,
        sites=3,
        subgroups="smoker,age:65",
        owners=owners,
        **trial.TASKS[task],
    ).summary
    plain = studies[task].summary
    assert summary[score] == pytest.approx(plain[score], abs=0.01)
    assert [group["samples"] for group in summary["subgroups"]] == [
        group["samples"] for group in plain["subgroups"]
    ]
    assert summary["patients"]["header"][3:] == ["all sites"]
    assert not any("measures" in site for site in summary["sites"].values())


def test_signals_give_a_number_with_or_without_the_other_modality(narrow):
    def device(seed, n):
        rng = np.random.default_rng(seed)
        load, heat = rng.uniform(1, 3, (2, n))
        waves = load[:, None, None] * np.sin(np.arange(32) + rng.uniform(0, 6, (n, 1)))[..., None]
        readings = np.c_[heat, rng.normal(size=n)]
        return {
            "shake": waves + rng.normal(0, 0.3, waves.shape),
            "state": readings,
            "label": load + heat,
        }

    done = fedsift.run({f"d{index}": device(index, 90) for index in range(3)}, task="regression")
    fresh = device(9, 300)
    labels = fresh.pop("label")
    assert done.summary["rmse"] < 0.25
    assert (
        rmse(fedsift.load(done.out / "model").predict(fresh).estimates["prediction"] - labels) < 0.5
    )
    answers = done.model("d0").predict({"shake": fresh["shake"]}).estimates
    assert rmse(answers["prediction"] - labels) < 0.7
    assert np.mean((answers["low"] < labels) & (labels < answers["high"])) > 0.8


def test_a_site_without_events_or_labels_gets_a_model_and_is_told_why():
    tables = trial.sites(4, 200)
    tables["s2"]["event"], tables["s3"]["event"] = 0, np.nan
    done = trial.study(tables, "survival")
    for name in ("s2", "s3"):
        assert done.summary["sites"][name]["concordance"] is None
        assert (
            np.corrcoef(done.model(name).predict(FRESH).estimates["risk"], trial.score(FRESH))[0, 1]
            > 0.9
        )
    assert "no event to score it on" in (done.out / "sites/s2/report.html").read_text()
    with pytest.raises(UserError, match="No site has an event"):
        trial.study({name: table.assign(event=0) for name, table in tables.items()}, "survival")


@pytest.mark.parametrize(
    ("task", "score"),
    [("classification", "auc"), ("regression", "rmse"), ("survival", "concordance")],
)
def test_a_site_that_is_left_out_scores_as_under_a_run_without_it(task, score):
    tables = dict(TABLES)
    tables["s2"] = tables["s2"].assign(
        age=120 - tables["s2"].age.where(tables["s2"].smoker == 1, 120 - tables["s2"].age)
    )
    site = trial.study(tables, task).summary["sites"]["s2"]
    without = trial.study({name: tables[name] for name in ("s0", "s1")}, task)
    refitted = fedsift.run({"s2": tables["s2"]}, validate=without.out / "model").summary["measures"]
    gap = abs(site["measures"][score]["value"] - refitted[score]["value"])
    assert abs(site["elsewhere"][score]["value"] - refitted[score]["value"]) < max(0.6 * gap, 0.01)


def test_subgroups_split_the_test_samples(studies):
    done = studies["regression"]
    rows = pd.concat(
        rows.assign(**done.model(name).predict(rows).estimates) for name, rows in TESTS.items()
    )
    old = rows[rows.age >= 65]
    *_, group = done.summary["subgroups"]
    assert (group["level"], group["samples"]) == ("65 or more", len(old))
    assert group["rmse"]["value"] == pytest.approx(rmse(old.prediction - old.stay))
    with pytest.raises(
        UserError, match=r"'smokes', which is no input column. Did you mean 'smoker'"
    ):
        trial.study(TABLES, "regression", subgroups="smokes")


def test_the_table_of_patients_has_the_training_rows_and_hides_small_counts():
    tables = trial.split(trial.sites(2, 150))
    tables["s0"].loc[:19, "pulse"], tables["s1"].loc[:1, "pulse"] = np.nan, np.nan
    tables["s1"]["smoker"] = 1 * (np.arange(150) < 3)
    done = trial.study(tables, "classification")
    table = pd.read_csv(done.out / "patients.csv", keep_default_na=False, dtype=str).set_index(
        ["characteristic", "level"]
    )
    rows = tables["s0"].query("split == 'train'")
    assert table.s0["age", ""] == f"{rows.age.mean():.1f} ({rows.age.std():.1f})"
    assert table.s0["died", "1"] == f"{rows.died.sum()} ({rows.died.sum():.1f})"
    assert table.s0["stage", "b"].split()[0] == str((rows.stage == "b").sum())
    assert table.loc["pulse", "missing"].tolist() == ["n (%)", "22 (11.0)", "20 (20.0)", "<5"]
    assert table.s1["smoker", "1"] == "<5"
    assert "&lt;5" in (done.out / "patients.html").read_text()


def test_too_few_test_patients_and_lone_outcomes_stay_at_their_site():
    tables = trial.split(trial.sites(3, 90))
    tables["s0"]["split"] = np.where(np.arange(90) < 3, "test", "train")
    tables["s1"]["stay"] = 40.0 * (np.arange(90) < 2)
    sheets = []

    def listen(request, answer):
        reply = answer()
        if isinstance(request, protocol.Close):
            sheets.append(protocol.Closed.unpack(reply).scores.sums)
        return reply

    done = run(
        write_patients("data", tables.values()),
        rounds=0,
        grid=meddling(listen),
        **trial.TASKS["regression"],
    )
    assert [sheet is None for sheet in sheets] == [True, False, False]
    assert json.loads((done.out / "sites/s0/results.json").read_text())["rmse"] > 0
    rows = {tuple(row[:2]): row[3:] for row in done.summary["patients"]["rows"]}
    assert (rows["rows", ""][2], rows["stay", ""][2]) == ("58", "0.00 (0.00)")


@pytest.mark.parametrize("task", trial.TASKS)
def test_explain_gives_curves_that_hold_the_truth_and_parts_that_add_up(studies, task, capsys):
    done, times = studies[task], 2 if task == "regression" else 1
    curves = {curve["column"]: curve for curve in done.summary["curves"]}
    age = curves["age"]
    truth = times * (np.array(age["points"]) - np.mean(age["points"])) / 15
    assert (abs(age["scores"] - truth) <= 3 * np.array(age["errors"]) + 0.05).all()
    assert 0.02 < age["errors"][-1] < 0.3
    assert curves["stage"]["scores"][0] == 0 < curves["stage"]["scores"][2]
    model = done.out / "sites/s0/model"
    assert age["measure"] in cli(capsys, "explain", model)[1]

    FRESH[:50].to_csv("fresh.csv", index=False)
    parts, answers = (printed(capsys, verb, model, "fresh.csv") for verb in ("explain", "predict"))
    expected = (
        np.log(answers["1"] / answers["0"]) if task == "classification" else answers.iloc[:, 1]
    )
    assert (parts.usual + parts[trial.INPUTS].sum(axis=1)).tolist() == pytest.approx(
        expected.tolist(), abs=1e-3
    )
    assert parts.age.corr(FRESH.age[:50]) > 0.9
    assert parts.age.abs().mean() > 3 * parts.pulse.abs().mean()
    assert open_model(model).digest in (model / "model-card.md").read_text()


def test_a_model_adapts_to_a_new_site_and_is_compared_with_the_one_before(studies, capsys):
    shared = studies["regression"].out / "model"
    trial.split({"": trial.site(7, 240, level=2)})[""].to_csv("new.csv", index=False)
    assert cli(capsys, "adapt", shared, "new.csv", "--out", "adapted")[0] == 0
    measures = json.loads(
        cli(capsys, "evaluate", "adapted", "new.csv", "--against", shared, "--json")[1]
    )["measures"]
    assert measures["rmse"]["value"] < 1.2 < 2 < measures["other_model"]["value"]
    assert measures["gain"]["value"] == pytest.approx(
        measures["other_model"]["value"] - measures["rmse"]["value"]
    )
    assert measures["gain"]["low"] > 0.7
    status, _, err = cli(
        capsys, "evaluate", "adapted", "new.csv", "--against", studies["survival"].out / "model"
    )
    assert (status, "cannot be compared" in err) == (2, True)


@pytest.mark.parametrize("secure_sum", [False, True])
def test_validation_scores_a_given_model_on_every_row_and_sends_nothing_else(studies, secure_sum):
    model = studies["classification"].out / "model"
    tables = {f"v{index}": trial.site(20 + index, 120) for index in range(3)}
    done = fedsift.run(tables, validate=model, secure_sum=secure_sum, subgroups="smoker")
    rows = trial.pooled(tables)
    risks = fedsift.load(model).predict(rows).probabilities[:, 1]
    measures = done.summary["measures"]
    assert (
        measures["samples"] == 360 == sum(group["samples"] for group in done.summary["subgroups"])
    )
    assert measures["brier"]["value"] == pytest.approx(np.mean((risks - rows.died) ** 2), rel=1e-4)
    assert "For the given model, the AUC" in repr(done)
    assert not [*done.out.glob("**/model.json")]
    log = "".join(path.read_text() for path in done.out.glob("sites/v0/runs/*/sent.jsonl"))
    assert "Signatures" not in log
    assert log.count('"Summand"') == secure_sum


def test_a_model_that_names_code_is_not_validated_without_the_owner(studies):
    model = open_model(studies["classification"].out / "model")
    model.reading = model.reading.but(embedders={"image": "their.code:run"})
    save_model(model, Path("theirs"))
    with pytest.raises(UserError, match=r"asks to run 'their.code:run'"):
        check_terms(configure({"validate": "theirs"}).run_terms(), deployed_home({"data": "."}))


@pytest.mark.parametrize(
    "setting", [{"task": "regression"}, {"effects": True}, {"subgroups": "age"}]
)
def test_noise_and_visits_refuse_what_they_cannot_cover(setting):
    with pytest.raises(UserError, match="cannot go with epsilon: one patient"):
        configure(setting | {"epsilon": 2})
    with pytest.raises(UserError, match="Leave --standing out"):
        configure(setting).run_terms(standing=True)
    terms = (
        configure(setting).run_terms().but(privacy=configure({"epsilon": 2}).run_terms().privacy)
    )
    with pytest.raises(UserError, match="visits and noise cannot cover"):
        check_terms(
            terms.but(reading=terms.reading.but(stable=True, precision="float32")),
            deployed_home({"data": "."}),
        )


def test_settings_that_do_not_suit_the_task_are_refused():
    with pytest.raises(UserError, match="trains classifiers in rounds"):
        configure({"task": "regression", "strategy": "fedavg"})
    with pytest.raises(UserError, match="go together"):
        configure({"task": "survival"})
