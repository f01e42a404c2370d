"""Budgets, and the rest of what a site's owner decides."""

import json
import re
from pathlib import Path

import pytest

from fedsift import protocol
from fedsift.errors import UserError
from fedsift.schema import frame
from fedsift.values import Budget
from tests.support.runs import meddling, run


def least(signals, way, **settings):
    with pytest.raises(UserError, match="least that would do") as raised:
        run(signals, {f"budget-{way}": 1000}, **settings)
    return int(re.search(r"would do is (\d+)", str(raised.value))[1])


@pytest.mark.parametrize("strategy", ["sift", "fedavg", "mfedmc", "ifca"])
@pytest.mark.parametrize("way", ["up", "down"])
def test_the_least_budget_does_and_no_budget_is_exceeded(two_sites, strategy, way, narrow):
    floor = least(two_sites, way, strategy=strategy)
    with pytest.raises(UserError, match=str(floor)):
        run(two_sites, {f"budget-{way}": floor - 1}, strategy=strategy)
    for budget in (floor, floor + 3_000, int(1.8 * floor)):
        done = run(two_sites, {f"budget-{way}": budget}, strategy=strategy, rounds=4)
        assert not done.troubles
        for name, site in done.summary["sites"].items():
            assert site[f"bytes_{way}"] <= budget
            assert site["accuracy"] is not None
            assert (done.out / "sites" / name / "model" / "model.json").exists()


@pytest.mark.parametrize("way", ["up", "down"])
@pytest.mark.parametrize("budget", [50, 400, 1200])
def test_no_round_passes_its_budget(two_sites, way, budget):
    done = run(two_sites, {f"round-budget-{way}": budget}, rounds=5)
    spent = [done.bytes(way, site=f"s{s}", round=r) for s in range(2) for r in range(1, 6)]
    assert max(spent) <= budget
    assert (max(spent) > 600) == (budget == 1200)
    assert not done.troubles


def test_the_smaller_of_the_studys_and_the_sites_budget_wins(signals):
    floor = least(signals, "up")
    owners = [{"budget-up": floor + 1000}, {"budget-up": "1MB"}]
    done = run(signals, rounds=30, budget_up=floor + 6000, owners=owners)
    sent = [site["bytes_up"] for site in done.summary["sites"].values()]
    assert sent[0] <= floor + 1000 < sent[1] <= floor + 6000


def test_a_site_that_cannot_afford_enrolment_is_told_the_least(signals):
    done = run(signals, owners=[{"budget-down": "2kB"}], wait=0.1)
    assert "least that would do" in done.troubles[0]["cause"]
    assert sorted(done.summary["sites"]) == ["s1", "s2", "s3"]


def test_a_site_holds_its_budget_against_a_coordinator_that_ignores_it(signals, monkeypatch):
    monkeypatch.setattr(frame, "WIDE_WIDTHS", (0,))
    budget = least(signals, "up") + 12_000
    monkeypatch.setattr(Budget, "within", lambda _, study: study)
    with pytest.raises(UserError, match="held back"):
        run(signals, out="out", rounds=30, owners=[{"budget-up": budget}])
    assert budget / 2 < sum(entry["bytes_up"] for entry in sent_log("out", "s0")) <= budget


def test_replies_that_never_arrive_still_count(signals):
    def lost(request, answer):
        return answer() and None if isinstance(request, protocol.Offer) else answer()

    budget = least(signals, "up", strategy="fedavg", encoder="head") + 20_000
    settings = {"strategy": "fedavg", "encoder": "head", "rounds": 8, "deadline": 0.02}
    done = run(signals, budget_up=budget, grid=meddling(lost, only=0), **settings)
    assert 20_000 < sum(entry["bytes_up"] for entry in sent_log(done.out, "s0")) <= budget


@pytest.mark.parametrize(
    ("kind", "limit"), [(protocol.Close, "budget-up"), (protocol.Offer, "round-budget-up")]
)
def test_a_run_at_its_owners_limit_can_be_resumed(signals, kind, limit):
    def crash(request, answer):
        reply = answer()
        if isinstance(request, kind):
            raise KeyboardInterrupt
        return reply

    head = {"strategy": "fedavg", "encoder": "head"}
    budget = least(signals, "up", **head) + 10_000 if limit == "budget-up" else 12_000
    settings = {"out": "out", "rounds": 5, "quorum": 1, "owners": [{limit: budget}], **head}
    with pytest.raises(KeyboardInterrupt):
        run(signals, grid=meddling(crash, only=0), **settings)
    done = run(signals, resume=True, **settings)
    assert done.summary["sites"]["s0"]["accuracy"] is not None
    assert not done.troubles


def test_adding_rounds_cannot_pass_a_budget(signals):
    settings = {"out": "out", "budget_up": least(signals, "up") + 2000, "resume": True}
    with pytest.raises(UserError, match="has spent its budget"):
        for rounds in range(8, 20):
            run(signals, rounds=rounds, **settings)
    assert sum(entry["bytes_up"] for entry in sent_log("out", "s0")) <= settings["budget_up"]
    assert Path("out/summary.json").exists()


def test_a_tight_round_budget_serves_the_modalities_in_turn(signals):
    history = run(signals, rounds=8, round_budget_down=1350).history
    assert {part for entry in history[5:-1] for part in entry["uploads"]} == {"acc", "gyro"}


def sent_log(out, site):
    (log,) = Path(out).glob(f"sites/{site}/runs/*/sent.jsonl")
    return [json.loads(line) for line in log.read_text().splitlines()]


def test_the_ledger_the_sites_log_and_the_messages_agree(signals):
    seen = []
    done = run(signals, grid=meddling(lambda _, answer: seen.append(answer()) or seen[-1], only=0))
    log, site = sent_log(done.out, "s0"), done.summary["sites"]["s0"]
    assert sum(map(len, seen)) == sum(entry["bytes_up"] for entry in log) == site["bytes_up"]
    assert sum(entry["bytes_down"] for entry in log) == site["bytes_down"]


@pytest.mark.parametrize("strategy", ["sift", "fedavg", "mfedmc"])
def test_a_private_modality_is_used_but_never_sent_even_when_asked_for(signals, strategy):
    replies = []
    grid = meddling(lambda _, answer: replies.append(answer()) or replies[-1], only=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("strategies.rounds.play._affordable", lambda *_: ["acc", "gyro"])
        done = run(signals, strategy=strategy, rounds=4, owners=[{"private": "acc"}], grid=grid)
    assert not any(b"acc" in reply for reply in replies[1:] if b"sizes" not in reply)
    assert "acc" not in protocol.Description.unpack(replies[0]).profile.moments
    assert done.bytes("down", site="s0", modality="acc") > 0


def test_a_misspelt_private_modality_is_an_error(signals):
    with pytest.raises(UserError, match="Did you mean 'gyro'"):
        run(signals, owners=[{"private": "giro"}])


def test_the_study_cannot_lower_the_owners_smallest_class(signals):
    members = run(signals, min_class_size=1, owners=[{"min-class-size": 13}]).state.members
    assert not members["s0"].contributions
    assert members["s1"].contributions["acc"].signature.counts == [12, 12, 12]


def test_a_factory_needs_the_owners_consent(signals):
    with pytest.raises(UserError, match="allow-code=true"):
        run(signals, encoder="tests.support.models:batch_norm", owners=[{"allow-code": False}])
