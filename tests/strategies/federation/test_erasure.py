"""A site that leaves for good, whatever is lost or restored from a backup."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from client_app import allowance
from fedsift import protocol
from fedsift.common import files
from fedsift.deploy.credentials import Served
from fedsift.protocol.transport import Roll
from strategies.federation import erasures, frames
from strategies.sift import config
from tests.support.runs import cli
from tests.support.sheets import save, ward, wards
from tests.support.visits import Fleet

SECRETS = [b"gangrene", b"tracer", b"submariner"]


@pytest.fixture
def hospitals(monkeypatch):
    monkeypatch.setattr(allowance, "VALUES_PER_NUMBER", 0.1)  # so that such small sites send all
    monkeypatch.setattr(config, "ADDITIVE_SHARE", 0)  # whose steps depend on the order of visits
    """Only the first, whose scales found the frame, has a class, a column and a category."""
    jobs = np.resize(["farmer", "driver", "clerk"], 120)
    lone = ward(2, 120, job=np.where(jobs == "driver", "submariner", jobs))
    lone["tracer"] = np.arange(120) % 7
    lone.loc[::5, "label"] = "gangrene"
    fleet = Fleet(wards(a=ward(0, 120, job=jobs), b=ward(1, 120, job=jobs), z=lone))
    fleet.visit(*"zab")
    return fleet


def secrets_in(*folders):
    paths = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    return {secret for path in paths for secret in SECRETS if secret in path.read_bytes()}


def test_an_erasure_leaves_the_federation_as_if_the_site_had_never_come(hospitals):
    fleet, stores = hospitals, [hospitals.store(name) for name in "ab"]
    assert secrets_in(fleet.out) == secrets_in(stores[0]) == set(SECRETS)
    fleet.erase("z")
    assert not secrets_in(fleet.out) and list(fleet.summary["sites"]) == ["a", "b"]
    assert fleet.federation.tallies["table"].pool._everyone.counts.tolist() == [84, 84]
    receipt = files.read_json(fleet.out / "erasures/z.json")
    assert receipt["models_with_its_sums"] == ["a", "b"] and not receipt["complete"]
    assert "table" in fleet.visit("a")[-3].priors and not secrets_in(stores[0])
    fleet.visit(*"bab", "a")
    assert files.read_json(fleet.out / "erasures/z.json")["complete"]
    assert fleet.summary["left_out"] == [{"site": "z", "state": "erased", "cause": ""}]

    never = Fleet("wards", out="never")
    never.visit(*"ababa")
    for ours, theirs in [(fleet.out, never.out), (stores[0], never.store("a"))]:
        assert (ours / "model/model.json").read_text() == (theirs / "model/model.json").read_text()
        assert len(list((ours / "model").iterdir())) == 3


def test_a_site_that_stays_away_cannot_put_an_erasure_off_for_ever(hospitals, monkeypatch):
    hospitals.erase("z")
    hospitals.visit("a")
    assert not files.read_json(hospitals.out / "erasures/z.json")["scales_replaced"]
    monkeypatch.setattr(frames, "LONGEST_WAIT", 0)
    hospitals.scheduler.poll()
    receipt = files.read_json(hospitals.out / "erasures/z.json")
    assert receipt["scales_replaced"] and receipt["models_with_its_sums"] == ["b"]


def test_a_visit_that_is_under_way_gets_nothing_of_an_erased_site(hospitals):
    save("wards/a/samples.csv", ward(5))
    asked = hospitals.connect("a")
    while not any(isinstance(request, protocol.Sign) for request in asked):
        hospitals.scheduler.poll()
    hospitals.erase("z")
    while hospitals.scheduler.poll():
        pass
    enrolments = [request for request in asked if isinstance(request, protocol.Enrol)]
    assert [each.schema_.classes for each in enrolments] == [["septic", "stable"]]


def is_complete(fleet):
    return files.read_json(fleet.out / "erasures/z.json")["complete"]


def restore(backup, fleet):
    shutil.rmtree(fleet.out)
    shutil.copytree(backup, fleet.out)
    fleet.restart()


def test_an_erasure_is_not_complete_while_a_model_has_the_site_though_its_file_is_gone(hospitals):
    Path("out/members/z").unlink()
    hospitals.restart()
    hospitals.erase("z")
    assert secrets_in(hospitals.store("a")) and not is_complete(hospitals)
    hospitals.visit(*"abab")
    assert is_complete(hospitals) and not secrets_in(*map(hospitals.store, "ab"), hospitals.out)


def test_an_erasure_waits_for_a_site_that_a_restored_folder_has_never_seen(hospitals):
    shutil.copytree("out", "backup")
    save("wards/c/samples.csv", ward(3))
    hospitals.visit("c")
    restore("backup", hospitals)
    hospitals.erase("z")
    hospitals.visit(*"abab")
    assert secrets_in(hospitals.store("c")) and not is_complete(hospitals)
    hospitals.visit("c")
    assert is_complete(hospitals) and not secrets_in(hospitals.store("c"))


@pytest.mark.parametrize("restored", [["roster"], ["folder"], ["roster", "folder"]])
def test_an_erasure_holds_if_any_part_remembers_it(hospitals, restored):
    shutil.copytree("out", "backup")
    earlier = hospitals.roll
    hospitals.erase("z")
    hospitals.visit("a")
    if "roster" in restored:
        hospitals.roll = earlier
    if "folder" in restored:
        restore("backup", hospitals)
    hospitals.restart()
    assert hospitals.visit("a")[-1].outcome == "served"

    if "roster" in restored:
        asked = hospitals.connect("z")
        hospitals.scheduler.poll()
        assert not asked and hospitals.remembered == (("z", "today"),)
    assert not secrets_in(hospitals.out, hospitals.store("a"))
    assert hospitals.summary["left_out"] == [{"site": "z", "state": "erased", "cause": ""}]


def test_a_site_can_neither_read_nor_make_up_an_erasure():
    ours, theirs = (Roll(erasures=(("north", "today"),), secret=key) for key in (b"a", b"b"))
    assert b"north" not in erasures.sealed(ours)[0]
    seals = [*erasures.sealed(ours), *erasures.sealed(theirs), b"", b"north"]
    assert list(erasures.unsealed(seals, ours)) == [("north", "today")]


def test_provision_fails_if_it_cannot_carry_the_erasure_out(hospitals, capsys):
    cli(capsys, "provision", "keys", "--host", "localhost", *(f"--site={name}" for name in "abz"))
    Served.add(Path("keys/coordinator"), hospitals.out)
    charter = Path("out/charter").read_bytes()
    Path("out/charter").write_bytes(charter[:100])
    status, _, said = cli(capsys, "provision", "keys", "--erase", "z")
    assert status == 1 and "not yet erased" in said and "charter" in said
    Path("out/charter").write_bytes(charter)
    assert cli(capsys, "provision", "keys", "--erase", "z")[0] == 0
    assert not secrets_in(hospitals.out)
