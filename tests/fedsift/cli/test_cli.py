import csv
import io
import json
import shutil
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsift.cli import app
from fedsift.common import files
from fedsift.config.settings import Settings
from tests.support.data import write_images, write_site
from tests.support.runs import ROOT, TINY, Outputs, cli, run


def test_the_demo_beats_training_alone_and_finds_the_wrists(capsys):
    status, out, err = cli(capsys, "run", "--rounds", 3)
    summary = Outputs(Path("runs/run-1")).summary
    assert status == 0
    assert "round 3/3" in err
    assert "training alone" in out
    assert summary["accuracy"] > 0.88 > 0.6 > summary["alone_accuracy"]
    wrists = [{site.rpartition("-")[2] for site in group} for group in summary["groups"]["acc"]]
    assert wrists == [{"left"}, {"right"}]


@pytest.mark.usefixtures("narrow")
def test_the_summary_keeps_the_contract(signals):
    summary = run(signals).summary
    assert list(summary)[:4] == ["format", "strategy", "seed", "rounds"]
    scores = ["accuracy", "macro_f1", "auc", "rare_recall", "majority_accuracy"]
    assert all(0 <= summary[key] <= 1 for key in scores)
    assert summary["majority_accuracy"] == pytest.approx(1 / 3)
    site = summary["sites"]["s0"]
    assert list(site) == [
        "n_train",
        "n_test",
        "accuracy",
        "alone_accuracy",
        "bytes_up",
        "bytes_down",
        "gain_interval",
    ]
    assert summary["bytes_up"] == sum(each["bytes_up"] for each in summary["sites"].values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "windw=3"], "Unknown setting 'windw'. Did you mean 'window'?"),
        (["--set", "local_epochs=3"], "Did you mean 'epochs'?"),
        (["--set", "prior=unifrom"], "Did you mean 'uniform'?"),
        (["--set", "fmcl.linkge=single"], "Did you mean 'fmcl.linkage'?"),
        (["--set", "fmlc.k=2"], "Did you mean 'fmcl.k'?"),
        (["--set", "budget-up=lots"], "'budget-up' cannot be 'lots'"),
        (["--set", "rounds"], "has no value"),
        (["--rounds", "-1"], "'rounds' cannot be '-1'"),
        (["--strategy", "fedavgg"], "Did you mean 'fedavg'?"),
        (["--strategy", "nowhere:Thing"], "Cannot load 'nowhere:Thing'"),
        (["--strategy", "json:JSONDecoder"], "is no strategy"),
        (["--data", "missing"], "missing does not exist"),
        (["."], "is not a study"),
    ],
)
def test_a_mistake_exits_2_before_any_work(capsys, arguments, message):
    status, out, err = cli(capsys, "run", *arguments)
    assert (status, out) == (2, "")
    assert message in err
    assert not Path("runs").exists()


def test_version_is_the_installed_packages(capsys, monkeypatch):
    assert cli(capsys, "--version") == (0, f"fedsift {metadata.version('fedsift')}\n", "")
    monkeypatch.setattr(metadata, "version", {"fedsift": "7.8.9+light"}.get)
    assert cli(capsys, "--version") == (0, "fedsift 7.8.9+light\n", "")


def test_help_shows_brackets_without_backslashes(capsys):
    pages = {}
    for command in app.registered_commands:
        name = command.callback.__name__
        status, page, _ = cli(capsys, name, "--help")
        assert status == 0 and "\\" not in page, name
        pages[name] = " ".join(page.split())
    assert "This site's data. [required]" in pages["join"]
    assert "How many seeds. [default: 3; x>=1]" in pages["compare"]
    assert "State and model. [default: BUNDLE/store]" in pages["join"]  # Rich would swallow this


@pytest.mark.usefixtures("narrow")
def test_runs_get_new_folders_and_resume_takes_the_latest(capsys, signals):
    for extra in (["--rounds", 0], ["--rounds", 1], ["--rounds", 2, "--resume"]):
        assert cli(capsys, "run", "--data", signals, *extra)[0] == 0
    assert [Outputs(path).summary["rounds"] for path in sorted(Path("runs").iterdir())] == [0, 2]
    assert Outputs(Path("runs/run-1")).state.terms.training.prior == "local"  # not the demo's


def test_check_lists_every_problem_and_run_refuses_the_same(capsys, signals):
    status, out, _ = cli(capsys, "check", signals)
    assert status == 0
    assert "s0: 45 samples, 36 to train on and 9 to test\n  acc: signal, 32 x 3" in out
    assert "classes: rest 15, run 15, walk 15" in out
    write_site(signals / "s1.npz", 1, label=np.array(["Rest", "run", "walk"] * 15))
    write_site(signals / "s2.npz", 2, acc=np.ones((45, 32, 4)))
    (signals / "s3.npz").write_text("no archive")
    for command in (["check", signals], ["run", "--data", signals]):
        status, out, err = cli(capsys, *command)
        assert status == 2
        for cause in ("differ only in case", "4 against 3 channels", "s3.npz cannot be read"):
            assert cause in out + err


@pytest.mark.usefixtures("narrow")
def test_init_writes_every_setting_and_the_study_runs(capsys, signals):
    assert cli(capsys, "init", "study", "--data", "signals", "--set", "fmcl.k=2")[0] == 0
    text = Path("study/pyproject.toml").read_text()
    config = tomllib.loads(text)["tool"]["flwr"]["app"]["config"]
    assert all(
        f"\n{key} = " in text and about.description[:50] in text
        for key, about in Settings.keys().items()
    )
    assert (config["sites"], config["fmcl"]["k"], config["data"]) == (4, 2, str(signals))
    assert cli(capsys, "run", "study", "--rounds", 2, "--strategy", "custom:Custom")[0] == 0
    expected, longer = run(signals).summary | {"strategy": "custom"}, len("custom") - len("sift")
    for site in expected["sites"].values():  # each is told the strategy's name
        site["bytes_down"] += longer
        expected["bytes_down"] += longer
    assert Outputs(Path("study/out")).summary == expected
    assert "exists already" in cli(capsys, "init", "study", "--data", "signals")[2]
    Path("study/strategies.py").touch()
    assert "would hide" in cli(capsys, "run", "study")[2]


@pytest.mark.usefixtures("narrow")
def test_the_example_strategy_runs_with_its_own_option(capsys, signals):
    shutil.copy(ROOT / "docs/examples/needy.py", ".")
    command = ["run", "--data", signals, "--strategy", "needy:Needy", "--rounds", 2, "--out", "out"]
    assert "Did you mean 'needy.uploads'" in cli(capsys, *command, "--set", "needy.upload=1")[2]
    assert cli(capsys, *command, "--set", "needy.uploads=3")[0] == 0
    assert [len(sites) for sites in Outputs(Path("out")).history[1]["uploads"].values()] == [3, 3]


def test_predict_answers_for_unlabelled_images_in_order(capsys, tmp_path):
    data = write_images(tmp_path / "data")
    model = run(data, embedder=TINY).out / "sites/a/model"
    status, out, _ = cli(capsys, "predict", model, data / "b" / "green")
    header, *rows = csv.reader(io.StringIO(out))
    assert (status, header) == (0, ["sample", "prediction", "blue", "green", "red"])
    assert [row[:2] for row in rows] == [[f"{index}.png", "green"] for index in range(8)]
    (data / "b/green/3.png").write_bytes(b"broken")
    assert "3.png: it cannot be read" in cli(capsys, "predict", model, data / "b")[2]
    assert "has no model.json" in cli(capsys, "predict", data, data)[2]


@pytest.mark.usefixtures("narrow")
def test_names_and_labels_stay_text(capsys, tmp_path):
    labels = np.array(["=1+1", "<script>x</script>", "../up"] * 15)
    for seed, name in enumerate(["=cmd", "<img src=x>", "_odd "]):
        write_site(tmp_path / "data" / f"{name}.npz", seed, label=labels)
    done = run(tmp_path / "data")
    assert {row["site"] for row in done.ledger()} == {"'=cmd", "<img src=x>", "_odd "}
    page = (done.out / "report.html").read_text()
    assert "<script" not in page and "<img" not in page and "&lt;script&gt;" in page
    out = cli(capsys, "predict", done.out / "sites/=cmd/model", tmp_path / "data/=cmd.npz")[1]
    assert not any(cell.startswith("=") for row in csv.reader(io.StringIO(out)) for cell in row)


@given(st.lists(st.text(min_size=1, max_size=200), min_size=2, max_size=2, unique=True))
def test_any_two_names_get_two_folders_of_their_own(names):
    first, second = (Path("/root", files.folder_name(name)) for name in names)
    assert first != second
    assert first.parent == Path("/root") and first.name not in ("..", "")
    assert len(first.name.encode()) < 255


@pytest.mark.usefixtures("narrow")
def test_compare_tabulates_and_keeps_finished_runs(capsys, two_sites):
    strategies = ["--strategy", "sift", "--strategy", "fedavg,codec=int4"]
    command = ["compare", "--data", two_sites, "--rounds", 1, "--out", "out", *strategies]
    assert cli(capsys, *command, "--seeds", 1)[0] == 0
    first = Path("out/sift/seed-0/summary.json").stat().st_mtime_ns
    assert "already holds runs" in cli(capsys, *command, "--seeds", 2)[2]
    status, out, _ = cli(capsys, *command, "--seeds", 2, "--resume")
    assert status == 0 and "(majority)" in out and "Calculated" in out
    assert Path("out/sift/seed-0/summary.json").stat().st_mtime_ns == first
    rows = list(csv.DictReader(Path("out/comparison.csv").read_text().splitlines()))
    runs = [Outputs(path) for path in sorted(Path("out/fedavg,codec=int4").iterdir())]
    assert float(rows[1]["accuracy"]) == pytest.approx(
        np.mean([r.summary["accuracy"] for r in runs])
    )
    assert rows[0]["alone_accuracy"] == rows[1]["alone_accuracy"]
    assert runs[0].state.terms.plan.bits == 4


def test_the_coordinator_never_imports_torch_and_nor_does_a_site_with_signals(signals):
    config = {"data": str(signals), "rounds": 1}
    script = f"""import json, sys
from fedsift.deploy.embedded import *
config = json.loads({json.dumps(config)!r})
run_embedded(config, EmbeddedGrid(simulated_nodes(config, "client_app:app")), "server_app:app")
assert "torch" not in sys.modules"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
