"""What commit 0f3d7d2 stored keeps opening. `write_format_3.py` wrote the archive there."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import fedsift
from client_app import consent
from fedsift.common import files
from fedsift.deploy.credentials import Bundle, Roster
from fedsift.storage import formats, migrations, records
from fedsift.storage.checkpoint import Checkpoint, GroupWeights
from fedsift.storage.store import Store
from fedsift.values import Terms
from strategies import FedAdam, Part, Round, Update
from tests.support.runs import ROOT, Outputs, cli, deployed, run
from tests.support.visits import Fleet

ARCHIVE = ROOT / "tests/release/format-3.zip"
EXPECTED = json.loads(zipfile.Path(ARCHIVE, "expected.json").read_text())


@pytest.fixture(autouse=True)
def unpacked(scratch):
    shutil.unpack_archive(ARCHIVE)


def assert_answers(folder, expected, tolerance):
    predictions = fedsift.load(folder).predict(expected["data"])
    assert predictions.labels == expected["labels"]
    assert predictions.unfamiliar.tolist() == expected["unfamiliar"]
    assert predictions.probabilities == pytest.approx(
        np.array(expected["probabilities"]), abs=tolerance
    )


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_a_model_predicts_as_it_did_and_exports(name, capsys):
    assert_answers(f"models/{name}", EXPECTED["models"][name], 1e-3)
    if "note" not in fedsift.load(f"models/{name}").modalities:
        assert cli(capsys, "export", f"models/{name}", "model.onnx")[0] == 0


def assert_near(folder, expected):
    """For a model that is fitted anew from stored sums, by today's estimator."""
    found = fedsift.load(folder).predict(expected["data"]).probabilities
    assert np.mean(found.argmax(axis=1) == np.argmax(expected["probabilities"], axis=1)) > 0.8
    assert abs(found - expected["probabilities"]).mean() < 0.12


def errors_apart(first, second):
    return abs(np.subtract(first["confusion"], second["confusion"])).sum() // 2


def test_a_shared_model_adapts(capsys):
    assert cli(capsys, "adapt", "models/shared", "listing/b", "--out", "new")[0] == 0
    assert_near("new", EXPECTED["adapted"])


@pytest.mark.parametrize("name", EXPECTED["runs"])
def test_a_run_that_was_stopped_ends_as_it_would_have(name):
    config, whole = EXPECTED["runs"][name].values()
    done = run("listing", config, resume=True)
    assert not done.troubles
    for key in ("rounds", "groups", "notes"):
        assert done.summary[key] == whole[key]
    if name == "noised":  # the rest of its noise is drawn anew
        assert done.summary["privacy"] == whole["privacy"]
        assert done.summary["accuracy"] > whole["accuracy"] - 0.15
    elif name in ("sift", "masked-adding", "masked-confirming"):
        assert errors_apart(done.summary, whole) <= 2
    else:
        assert done.summary["confusion"] == whole["confusion"]
        assert done.summary["auc"] == pytest.approx(whole["auc"], abs=0.01)


@pytest.mark.parametrize("name", EXPECTED["finished"])
def test_a_finished_run_is_reported_and_stays_as_it_is(name, capsys):
    config = EXPECTED["finished"][name]
    before = Outputs(Path(config["out"])).summary
    assert cli(capsys, "report", config["out"])[0] == cli(capsys, "status", config["out"])[0] == 0
    assert run("listing", config, resume=True).summary == before
    Path(config["out"], "summary.json").unlink()
    assert errors_apart(run("listing", config, resume=True).summary, before) <= 2


@pytest.mark.parametrize("name", EXPECTED["standing"])
def test_a_standing_federation_keeps_its_members_sums_until_it_has_them_anew(name):
    """Under noise that would cost their epsilon, so it keeps its frame."""

    def accounts():
        return [path.read_text() for path in sorted(Path().glob(f"{name}-stores/*/privacy.json"))]

    def revisions():
        return [frame.shape.revision for frame in fleet.federation.state.frames["table"]]

    expected, spent, noised = EXPECTED["standing"][name], accounts(), "noised" in name
    assert len(spent) == (3 if noised else 0)
    fleet = Fleet("visitors", name, **expected["config"])
    for site in "abc":
        assert revisions() == ([0] if noised else [0, 1])
        asked = fleet.visit(site, allow_code=True)
        assert asked[-1].outcome == "served"
        assert ("Sign" in [type(request).__name__ for request in asked]) != noised
        if site == "a":
            assert_near(fleet.out / "model", expected["shared"])
            assert_near(fleet.store("a") / "model", expected["site"])
    assert revisions() == [0 if noised else 1]
    for key in ("groups", "classes", "privacy"):
        assert fleet.summary.get(key) == expected["summary"].get(key)
    assert [site["visits"] for site in fleet.summary["sites"].values()] == [3, 3, 3]
    assert accounts() == spent


def test_an_erasure_stays_on_record():
    before = files.read_json(Path("standing/erasures/gone.json"))
    fleet = Fleet("visitors", "standing", **EXPECTED["standing"]["standing"]["config"])
    fleet.visit("a")
    assert files.read_json(Path("standing/erasures/gone.json")) == before


def test_a_store_keeps_its_approval_and_the_study_that_waits(capsys):
    status, shown, _ = cli(
        capsys, "preview", "stores/a", "--data", "listing/a", "--set=allow-code=true"
    )
    (held,) = consent.held(Path("stores/a"))
    assert status == 0 and shown.split()[-1] == held.name
    assert records.load(held, Terms).reading.seed == 1

    owners = [owner | {"allow-code": True} for owner in deployed("listing")]
    owners[0]["hold"] = True
    assert "a" in run("listing", EXPECTED["approved"], owners=owners).summary["sites"]
    assert cli(capsys, "approve", "stores/a", held.name)[0] == 0
    assert "a" in run("listing", EXPECTED["approved"], seed=1, owners=owners).summary["sites"]


def test_a_moved_approval_leaves_no_file_whose_deletion_would_withdraw_nothing():
    (old,) = Path("stores/a/approved").iterdir()
    consent.held(Path("stores/a"))
    (new,) = Path("stores/a/approved").iterdir()
    assert new != old


def test_a_migrated_store_drops_its_oldest_runs_first():
    root = Path("standing-noised-stores/a")
    (standing,) = (root / "runs").iterdir()
    for age in range(1, 7):
        shutil.copytree(standing, root / "runs" / f"{age:016}")
        os.utime(root / "runs" / f"{age:016}" / "sent.jsonl", (1000 - age, 1000 - age))
    Store(root, "f" * 16).prune()
    kept = {path.parent.name for path in root.glob("runs/*/agreement")}
    assert kept == {standing.name, f"{1:016}"}


def test_a_visitor_keeps_its_noised_sums_and_no_exact_ones():
    root = Path("standing-noised-stores/a")
    Store(root, "f" * 16)
    assert list(root.glob("runs/*/noised-*"))
    assert not list(root.glob("runs/*/exact-*"))


def test_a_roster_and_a_bundle_open():
    assert Bundle.read(Path("keys/sites/a/site.json")).name == "a"
    assert sorted(Roster.read(Path("keys/coordinator/roster.json")).roll().credentials) == [
        "a",
        "b",
    ]


def test_format_2_which_was_never_released_is_refused():
    checkpoint, manifest = Path("runs/sift/checkpoint"), Path("models/sift/model.json")
    checkpoint.write_bytes(checkpoint.read_bytes().replace(b"format 3", b"format 2", 1))
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))
    with pytest.raises(fedsift.UserError, match="format 2"):
        run("listing", EXPECTED["runs"]["sift"]["config"], resume=True)
    with pytest.raises(fedsift.UserError, match="format 2"):
        fedsift.load("models/sift")


def test_fedadams_moments_go_on_in_flowers_fedadam():
    """Format 3 kept a pair of moments for each array of each group."""
    _, content = formats.read(Path("runs/fedprox/checkpoint"))
    content["config"]["strategy"] = "fedadam"
    name, part = next(iter(content["parts"].items()))
    weights = GroupWeights.model_validate(part["encoders"][0]).weights
    part["memory"] = {
        0: {key: [np.full(w.shape, 2.0), np.full(w.shape, 9.0)] for key, w in weights.items()}
    }
    state = Checkpoint.model_validate(migrations.upgraded("Checkpoint", content, 3))

    part = Part(name, state.parts[name], bits=32)
    still = Update(next(iter(part.members)), 1, lambda: {k: 0 * w for k, w in weights.items()})
    FedAdam({}).average(Round(5000, [], None), part, [still])
    step = 0.01 * 0.9 * 2 / ((0.99 * 9) ** 0.5 + 0.001)
    assert part.weights(0)["bias"] == pytest.approx(weights["bias"] + step, abs=1e-6)
