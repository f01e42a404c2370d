import errno
import os
import random

import pytest

from fedsift.common import files
from fedsift.deploy.embedded import EmbeddedGrid
from fedsift.errors import RunError, UserError
from tests.support.data import write_site
from tests.support.processes import Processes, until
from tests.support.runs import Outputs, run


class Crash(BaseException):
    pass


@pytest.mark.parametrize("strategy", ["sift", "mfedmc", "harmony", "local"])
def test_a_crash_at_a_write_changes_nothing(two_sites, strategy, monkeypatch, narrow):
    writes, fatal, sync = [], None, os.fsync

    def counted(descriptor):
        writes.append(descriptor)
        if len(writes) == fatal:
            raise Crash
        sync(descriptor)

    monkeypatch.setattr(os, "fsync", counted)
    unbroken = run(two_sites, strategy=strategy, rounds=3)
    total = len(writes)
    for fatal in [1, *random.Random(0).sample(range(2, total - 1), 5), total - 1, total]:
        writes.clear()
        with pytest.raises(Crash):
            run(two_sites, strategy=strategy, rounds=3, out=f"broken-{fatal}")
        resumed = run(two_sites, strategy=strategy, rounds=3, out=f"broken-{fatal}", resume=True)
        assert resumed.summary == unbroken.summary
        assert resumed.ledger() == unbroken.ledger()


def test_sigkill_and_resume(two_sites, tmp_path):
    command = ["fedsift", "run", "--data", two_sites, "--rounds", 24, "--out", "out", "--resume"]
    with Processes(tmp_path) as processes:
        for moment in (" 0/24", " 6/24", "14/24"):
            process = processes.start(*command)
            until(lambda: moment in process.log.read_text() or process.poll() is not None)  # noqa: B023
            process.kill()
            process.wait()
        assert processes.start(*command).wait() == 0
    assert Outputs(tmp_path / "out").summary == run(two_sites, rounds=24).summary


@pytest.mark.usefixtures("narrow")
def test_a_finished_run_resumes_to_itself_or_to_more_rounds(signals):
    first = run(signals, out="out").summary
    assert run(signals, out="out", resume=True).summary == first
    assert run(signals, out="out", resume=True, rounds=4).summary == run(signals, rounds=4).summary


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "already holds a run"),
        ({"resume": True, "seed": 1}, "'seed' was 0 and is now 1"),
        ({"resume": True, "sift.share": 0.5}, "'sift.share' was 0.25"),
        ({"resume": True, "rounds": 1}, "2 are done"),
    ],
)
@pytest.mark.usefixtures("narrow")
def test_an_existing_run_is_left_whole(two_sites, settings, message):
    out = run(two_sites, out="out").out
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    with pytest.raises(UserError, match=message):
        run(two_sites, settings, out="out")
    assert all(path.read_bytes() == content for path, content in before.items() if content)


@pytest.mark.parametrize("rounds", [2, 3], ids=["finished", "unfinished"])
@pytest.mark.usefixtures("narrow")
def test_changed_data_is_refused_on_resume(signals, rounds):
    out = run(signals, out="out").out
    before = (out / "checkpoint").read_bytes()
    write_site(signals / "s2.npz", 77)
    with pytest.raises(UserError, match="data of site 's2' has changed"):
        run(signals, out="out", resume=True, rounds=rounds)
    assert (out / "checkpoint").read_bytes() == before
    assert (out / "summary.json").exists()


@pytest.mark.usefixtures("narrow")
def test_a_full_disk_leaves_the_checkpoint_whole(two_sites, monkeypatch):
    done = run(two_sites, out="out")

    def full(_):
        if (done.out / ".checkpoint.draft").exists():
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space left"):
        patch.setattr(os, "fsync", full)
        run(two_sites, out="out", resume=True, rounds=4)
    assert done.state.round == 2
    assert (
        run(two_sites, out="out", resume=True, rounds=4).summary == run(two_sites, rounds=4).summary
    )


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda b: b[:-9], "damaged"), (lambda b: b.replace(b"format 4", b"format 5", 1), "Upgrade")],
)
@pytest.mark.usefixtures("narrow")
def test_a_checkpoint_that_cannot_be_read_is_named(signals, spoil, message):
    checkpoint = run(signals, out="out").out / "checkpoint"
    files.write(checkpoint, spoil(checkpoint.read_bytes()))
    with pytest.raises(UserError, match=message):
        run(signals, out="out", resume=True)


@pytest.mark.usefixtures("narrow")
def test_a_store_keeps_only_the_generations_that_may_be_needed(two_sites):
    assert len(list(run(two_sites, rounds=24).out.glob("sites/s0/runs/*/generation-*"))) <= 3


@pytest.mark.parametrize("secure_sum", [False, True])
def test_a_newcomer_changes_no_finished_run_but_may_have_a_model_from_totals(
    signals, secure_sum, narrow
):
    def first_three(nodes):
        return EmbeddedGrid(dict(list(nodes.items())[:3]))

    settings = {"secure-sum": secure_sum, "rounds": 0, "wait": 1, "deadline": 0.2, "out": "out"}
    before = run(signals, settings, grid=first_three).summary
    after = run(signals, settings, resume=True).summary
    assert len(after["sites"]) == (4 if secure_sum else 3)
    assert secure_sum or after == before
