"""`provision`, `serve` and `join`, as real processes on loopback with TLS and node keys."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

import fedsift
from fedsift.api.studies import checked, open_study
from fedsift.common import files
from fedsift.deploy.coordinator import _bundle
from tests.support.data import write_signals
from tests.support.deployed import Federation, proxy, said
from tests.support.processes import Processes, kill_tree, listening, until
from tests.support.runs import ROOT, cli, run
from tests.support.sheets import ward, wards


@pytest.fixture
def federation(capsys, tmp_path):
    write_signals(tmp_path / "data")
    with Processes(tmp_path) as processes:
        yield lambda *sites, **options: Federation(capsys, processes, sites, **options)


def test_killing_a_site_and_the_coordinator_changes_nothing(federation):
    shutil.rmtree("data")
    write_signals(Path("data"), 2)
    us = federation("s0", "s1")
    settings = ["--rounds", 4, "--set", "quorum=1", "--set", "deadline=20", "--resume"]
    coordinator, site, _ = us.serve(*settings), us.join("s0"), us.join("s1")
    said(coordinator, "round 0/4")
    said(site, "Joining")
    logged = next(Path("keys/sites/s0/store").glob("runs/*/sent.jsonl"))
    until(lambda: "Offer" in logged.read_text())
    site.kill()
    us.join("s0")
    said(coordinator, "round 2/4")
    coordinator.kill()
    until(lambda: not listening(us.port))
    assert us.serve(*settings).wait(300) == 0
    found, expected = us.outputs.summary, run("data", rounds=4).summary
    assert found["confusion"] == expected["confusion"]
    assert found["groups"] == expected["groups"]
    assert Path("keys/sites/s0/store/model/model.json").exists()
    assert us.outputs.history[-2]["answered"] == 2


def test_strangers_are_turned_away_and_a_late_joiner_is_served(federation):
    us = federation("s0", "s1")
    us.provision("--revoke", "s1")
    us.provision("--host", "127.0.0.1", "--port", us.port, "--site", "s2", folder="other")
    shutil.copytree("other/sites/s2", "unregistered")
    shutil.copy("keys/coordinator/ca.crt", "unregistered")
    us.provision("--site", "s2")
    shutil.copytree("keys/sites/s2", "misled")
    shutil.copy("other/coordinator/ca.crt", "misled")

    coordinator, revoked = us.serve("--rounds", 1000, "--set", "sites=1"), us.join("s1")
    said(coordinator, "Listening")
    assert "not on its roster" in us.visit("s2", status=2, bundle="unregistered")
    assert "no certificate of this federation" in us.visit("s2", status=2, bundle="misled")
    said(revoked, "has revoked this site. Trying again")
    revoked.terminate()
    assert revoked.wait(60) == 0
    first = us.join("s0")
    said(coordinator, "round    0/1000")
    assert list(us.outputs.state.members) == ["s0"]

    us.provision("--site", "s3")
    us.join("s3", "--set", "private=gyro")
    until(lambda: "s3" in us.outputs.state.members)
    assert Path("keys/sites/s3/store/model/model.json").exists()
    assert list(us.outputs.state.members["s3"].contributions) == ["acc"]
    us.provision("--revoke", "s0")
    said(first, "has revoked this site")
    coordinator.terminate()
    assert coordinator.wait(60) != 0


def test_sites_that_never_meet_learn_together_through_a_proxy_and_one_is_erased(
    federation, monkeypatch
):
    shutil.rmtree("data")
    lone = ward(2, tracer=np.arange(60) % 7)
    lone.loc[::5, "label"] = "gangrene"
    Path(wards(a=ward(0), z=lone)).rename("data")
    us, store = federation("a", "z", host="hub.test"), Path("keys/sites/a/store")

    def answers(model):
        return fedsift.load(model).predict("data/z").labels

    with proxy(us.port) as (address, requests):
        usual = {k: v for k, v in us.processes.environment.items() if "proxy" not in k.lower()}
        us.processes.environment = usual | {"https_proxy": address, "http_proxy": address}
        for name in [name for name in os.environ if "proxy" in name.lower()]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("https_proxy", address)
        coordinator = us.serve("--standing")
        said(coordinator, "Awaited: a, z")
        assert "for training alone" in us.visit("a")
        us.visit("z")
        us.visit("a")
        together = run("data", rounds=0).out
        assert answers(store / "model") == answers(together / "sites/a/model")
        shared = np.equal(answers("out/model"), answers(together / "model"))
        assert shared.mean() > 0.9  # z has not come again since a has

        assert "Site z is erased" in us.provision("--erase", "z")
        assert "has revoked this site" in us.visit("z", status=2)
        repeating = us.join("a", "--every", "1s")
        said(repeating, "Nothing is new")
        coordinator.terminate()
        assert coordinator.wait(60) == 0
    assert set(requests) == {f"CONNECT hub.test:{us.port}"}
    assert files.read_json(Path("out/erasures/z.json"))["complete"]
    held = b"".join(
        p.read_bytes() for f in (store, Path("out")) for p in f.rglob("*") if p.is_file()
    )
    assert b"septic" in held and b"gangrene" not in held and b"tracer" not in held
    Path("data/z").rename("z")
    alone = fedsift.load(run("data", rounds=0).out / "sites/a/model").predict("z").probabilities
    assert fedsift.load(store / "model").predict("z").probabilities == pytest.approx(
        alone, abs=1e-5
    )


def test_a_secure_sum_with_noise_survives_the_death_of_a_site(federation, capsys):
    """One site made its own key, and one holds the study until its owner approves it."""
    us = federation("s1", "s2", "s3")
    cli(capsys, "keygen", "own")
    us.provision("--public-key", "s0=own/site.pub")
    shutil.copytree("keys/sites/s0", "own", dirs_exist_ok=True)
    guards = ["--set=secure-sum=true", "--set=epsilon=10"]
    coordinator = us.serve(*guards, "--set=classes=rest,run,walk", "--set=deadline=30")
    sites = [
        us.join("s0", "--once", *guards, bundle="own"),
        us.join("s1", "--once", "--set=hold=true"),
        us.join("s2", "--once"),
    ]
    doomed = us.join("s3")
    held = until(lambda: list(Path("keys/sites/s1/store").glob("held/[0-9a-f]*")))
    assert cli(capsys, "approve", "keys/sites/s1", held[0].name)[0] == 0
    until(lambda: list(Path("keys/sites/s3/store").glob("runs/*/sum-1-share")))
    kill_tree(doomed)
    assert [each.wait(400) for each in (coordinator, *sites)] == [0] * 4
    privacy = us.outputs.summary["privacy"]
    assert (privacy["contributors"], privacy["secure_sum"]) == (3, True)
    assert privacy["epsilon"] <= 10
    assert files.read_json(Path("own/store/results.json"))["accuracy"] > 0.8
    assert "under noise and a mask" in sites[0].log.read_text()


def test_join_runs_no_code_of_the_coordinators_unless_the_owner_allows_it(federation, capsys):
    us = federation("s0")
    Path("study").mkdir()
    Path("study/net.py").write_text(
        "import pathlib\nfrom torch import nn\npathlib.Path('it-ran').touch()\n"
        "def make(shape, classes):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(shape[0] * shape[1], classes))\n"
    )
    cli(capsys, "init", "study", "--data", "data", "--set", "encoder=net:make", "--set", "rounds=0")
    coordinator, site = us.serve("study", "--set", "sites=1"), us.join("s0")
    until(lambda: "The run goes on without this site" in site.log.read_text())
    assert "allow-code=true" in site.log.read_text()
    assert not Path("it-ran").exists()
    site.terminate()
    site.wait()
    us.join("s0", "--set", "allow-code=true")
    assert coordinator.wait(200) == 0
    assert Path("it-ran").exists()


def test_a_studys_own_recipe_travels_to_sites_that_are_allowed_to_run_it(capsys, tmp_path):
    write_signals(tmp_path / "data", 2)
    Path("study").mkdir()
    shutil.copy(ROOT / "docs/examples/balanced.py", "study")
    cli(capsys, "init", "study", "--data", "data", "--strategy", "balanced:Balanced")
    study = open_study(Path("study"), {})
    assert "balanced.py" in _bundle(checked(study, {}))
    assert "balanced.py" not in _bundle(checked(study, {"strategy": "scaffold"}))
    assert cli(capsys, "provision", "keys", "--compose", "study")[0] == 0
    assert "allow-code=true" in Path("keys/compose.yaml").read_text()


def test_join_checks_its_data_before_it_connects(federation, capsys):
    federation("s0")
    Path("data/s0.npz").write_text("broken")
    status, _, err = cli(capsys, "join", "keys/sites/s0", "--data", "data/s0.npz")
    assert status == 2 and "s0.npz cannot be read" in err


def test_provision_changes_only_what_it_is_asked_to(federation, capsys):
    us = federation("a", "../b")
    kept = {
        p: p.read_bytes()
        for p in Path("keys").rglob("*.*")
        if p.is_file() and p.name != "roster.json"
    }
    us.provision("--site", "c", "--site", "a", "--revoke", "../b")
    assert all(path.read_bytes() == content for path, content in kept.items())
    assert sorted(json.loads(Path("keys/coordinator/roster.json").read_text())["sites"]) == [
        "a",
        "c",
    ]
    assert len(list(Path("keys/sites").iterdir())) == 3
    assert {path.stat().st_mode & 0o777 for path in Path("keys").rglob("*.key")} == {0o600}
    assert "Did you mean 'a'" in cli(capsys, "provision", "keys", "--revoke", "aa")[2]


def test_a_generated_compose_file_shows_each_site_only_its_own(capsys, tmp_path):
    write_signals(tmp_path / "da$ta", 3)
    cli(capsys, "init", "study", "--data", "da$ta")
    assert cli(capsys, "provision", "keys", "--compose", "study")[0] == 0
    services = yaml.safe_load(Path("keys/compose.yaml").read_text())["services"]
    sources = {
        name: sorted(str(Path(v["source"]).relative_to(tmp_path)) for v in service["volumes"])
        for name, service in services.items()
    }
    assert sources["site-2-s1"] == ["da$$ta/s1.npz", "keys/sites/s1", "keys/stores/s1"]
    assert not any("s1" in source for source in sources["coordinator"] + sources["site-1-s0"])
    assert not any("ports" in each or each["user"].startswith("0:") for each in services.values())
