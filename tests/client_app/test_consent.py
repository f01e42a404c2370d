"""What a site's owner sees and decides before anything leaves: studies, and the site's own key."""

import json
from pathlib import Path

import pytest

from client_app import consent
from fedsift import protocol
from fedsift.deploy.credentials import Roster
from fedsift.privacy.identity import Identity
from fedsift.storage.site import study_id
from strategies import Sift
from tests.support.runs import cli, deployed, run
from tests.support.sheets import ward, wards
from tests.support.visits import Fleet

pytestmark = pytest.mark.usefixtures("narrow")


def test_a_held_study_gets_nothing_until_it_is_approved(signals, capsys):
    owners = deployed(signals)
    owners[0] |= {"hold": True, "log-contents": True}
    settings = {"rounds": 1, "sites": 4, "owners": owners, "wait": 0.01}
    done = run(signals, **settings)
    assert "s0" not in done.summary["sites"] and "not approved" in done.troubles[0]["cause"]
    assert "waits for approval" in cli(capsys, "status", "stores/s0")[1]
    status, shown, _ = cli(capsys, "preview", "stores/s0", "--data", signals / "s0.npz")
    assert status == 0 and "the mean of 12 samples of walk" in shown
    assert not list(Path("stores/s0").glob("runs/*/sent.jsonl"))

    assert cli(capsys, *shown.split("To agree: fedsift ")[1].split())[0] == 0
    member = run(signals, **settings).state.members["s0"]
    assert f"36        {member.profile.moments['acc'].mean[0]:.6g} " in shown
    log = next(Path("stores/s0").glob("runs/*/sent.jsonl"))
    entry = json.loads(log.read_text().splitlines()[1])
    kept = json.loads((log.parent / "sent" / f"{entry['sha256']}.json").read_text())["contents"]
    assert (
        kept["contributions"]["acc"]["signature"]["vectors"]
        == member.contributions["acc"].signature.vectors.tolist()
    )
    for change in ({"seed": 1}, {"rounds": 2}, {"strategy": "fmcl"}):
        assert "s0" not in run(signals, **settings | change).summary["sites"]


def test_a_coordinator_must_keep_to_the_approved_study(signals, capsys, monkeypatch):
    owners = [each | {"hold": True} for each in deployed(signals)[:1]]
    cli(capsys, "init", "study", "--data", signals, "--set", "rounds=0")
    shown = cli(capsys, "preview", "study", "--data", signals / "s0.npz")[1]
    Path("stores/s0").mkdir(parents=True)
    cli(capsys, "approve", "stores/s0", shown.split()[-1])
    settings = {"rounds": 0, "owners": owners, "wait": 0.01, "deadline": 0.01}
    assert "s0" in run(signals, **settings).summary["sites"]
    real = protocol.Describe.pack

    def with_more_epochs(request):
        terms = request.terms.but(training=request.terms.training.but(epochs=9))
        return real(request.but(terms=terms))

    monkeypatch.setattr(protocol.Describe, "pack", with_more_epochs)
    assert "s0" not in run(signals, **settings).summary["sites"]


@pytest.mark.parametrize("guard", ["secure-sum=true", "epsilon=2"])
def test_a_preview_shows_the_sums_before_masks_and_noise(capsys, guard):
    data = wards(a=ward(0))
    cli(capsys, "init", "study", "--data", data, "--set", guard, "--set", "classes=septic,stable")
    status, shown, said = cli(capsys, "preview", "study", "--data", Path(data, "a"), "--full")
    assert "Sent" not in said
    assert status == 0 and "The sum of scatter" in shown and "..." not in shown
    assert ("before noise of deviation" in shown) == guard.startswith("epsilon")
    assert not list(Path().rglob("privacy.json"))


def test_a_visit_is_held_too(signals, capsys):
    fleet = Fleet(signals)
    assert "not approved" in fleet.visit("s0", hold=True)[-1].text
    cli(capsys, "approve", fleet.store("s0"), next(fleet.store("s0").glob("held/*")).name)
    assert fleet.visit("s0", hold=True)[-1].outcome == "served"


def test_a_standing_study_can_be_approved_before_the_first_visit(signals, capsys):
    cli(capsys, "init", "study", "--data", signals)
    shown = cli(capsys, "preview", "study", "--data", signals / "s0.npz", "--standing")[1]
    fleet = Fleet(signals)
    fleet.store("s0").mkdir(parents=True)
    cli(capsys, "approve", fleet.store("s0"), shown.split()[-1])
    assert fleet.visit("s0", hold=True)[-1].outcome == "served"


def test_an_approval_is_for_one_federation(capsys):
    for folder in ("first", "second"):
        cli(capsys, "provision", folder, "--host", "localhost", "--site", "a")
    first, second = (consent.federation_of(Path(f"{f}/sites/a")) for f in ("first", "second"))
    terms, store = Sift({}).run_terms(), Path("store")
    with pytest.raises(consent.HeldError):
        consent.check(store, terms, first)
    assert cli(capsys, "approve", store, study_id(terms))[0] == 0
    consent.check(store, terms, first)
    with pytest.raises(consent.HeldError):
        consent.check(store, terms, second)


def test_a_preview_says_how_many_patients_stand_behind_each_number(capsys):
    table = ward(0, 120, group=[f"p{row // 4}-{row % 2}" for row in range(120)])
    table.loc[:3, "label"] = "gangrene"
    data = wards(a=table)
    cli(capsys, "init", "study", "--data", data)
    shown = " ".join(cli(capsys, "preview", "study", "--data", Path(data, "a"))[1].split())
    assert "gangrene 2 its name septic 20 its name, count and mean" in shown
    assert "table the mean of 40 samples of septic 3 20" in shown
    assert "no more than 26 numbers leave in all" in shown


def test_a_key_made_at_the_site_never_reaches_provision(capsys):
    made = cli(capsys, "keygen", "mine")[1]
    secret = Path("mine/site.key").read_bytes()
    assert cli(capsys, "keygen", "mine")[1] == made and Path("mine/site.key").read_bytes() == secret
    Path("sent.pub").write_bytes(
        b"\xef\xbb\xbf" + Path("mine/site.pub").read_bytes().replace(b"\n", b"\r\n")
    )
    status, said, _ = cli(
        capsys, "provision", "keys", "--host", "localhost", "--public-key", "a=sent.pub"
    )
    assert status == 0 and made.split()[-1] in said
    assert sorted(path.name for path in Path("keys/sites/a").iterdir()) == ["ca.crt", "site.json"]
    assert "has no site.key" in cli(capsys, "join", "keys/sites/a", "--data", ".")[2]
    Path("keys/sites/a/ca.crt").rename("mine/ca.crt")
    credential = Roster.read(Path("keys/coordinator/roster.json")).roll().credentials["a"]
    assert Identity(Path("mine"), ()).vouched_for("a", credential) == made.split()[-1]

    cli(capsys, "keygen", "other")
    for pair, message in [
        ("b=mine/site.key", "is a private key"),
        ("b=keys/sites/a/site.json", "is no site's key"),
        ("b=sent.pub", "is that of 'a'"),
        ("a=other/site.pub", "has another key"),
        ("b", "names no file"),
    ]:
        assert message in cli(capsys, "provision", "keys", "--public-key", pair)[2]
    assert (
        cli(capsys, "provision", "keys", "--revoke", "a", "--public-key", "a=other/site.pub")[0]
        == 0
    )
