"""Once sites have spent privacy on the sums, no one site's fault may cost the others the model."""

import pytest

from fedsift import protocol
from fedsift.deploy.embedded import EmbeddedGrid
from tests.support.data import CLASSES
from tests.support.runs import request_in, run

pytestmark = pytest.mark.usefixtures("narrow")
NOISED = {"epsilon": 50, "classes": ",".join(CLASSES), "rounds": 0, "wait": 1, "deadline": 0.2}


def leaving_after_the_sums(count):
    """A grid whose first `count` sites fall silent once they are asked to enrol."""
    gone = set()

    def mortal(node):
        def handle(message):
            if isinstance(request_in(message), protocol.Enrol):
                gone.add(node)
            return None if node in gone else node(message)

        return handle

    return lambda nodes: EmbeddedGrid(
        {key: mortal(node) if at < count else node for at, (key, node) in enumerate(nodes.items())}
    )


def closed(done):
    return sorted(path.parent.name for path in done.out.glob("sites/*/results.json"))


@pytest.mark.parametrize("leaving", [1, 4])
def test_the_model_needs_no_quorum_once_the_sums_are_in(signals, leaving):
    done = run(signals, NOISED, quorum=1.0, grid=leaving_after_the_sums(leaving), out="out")
    assert (done.out / "model/model.json").exists()
    assert closed(done) == ["s0", "s1", "s2", "s3"][leaving:]
    assert sum("it was away" in note["note"] for note in done.summary["notes"]) == leaving
    assert len(closed(run(signals, NOISED, out="out", resume=True))) == 4


@pytest.mark.parametrize("way", ["up", "down"])
def test_a_budget_that_just_covers_a_run_gives_every_site_its_model(signals, way):
    free = run(signals, NOISED)
    used = max(site[f"bytes_{way}"] for site in free.summary["sites"].values())
    assert len(closed(run(signals, NOISED | {f"budget-{way}": used + 400}))) == 4


def test_a_budget_that_runs_out_after_the_sums_leaves_the_shared_model(signals):
    free = run(signals, NOISED)
    used = max(site["bytes_down"] for site in free.summary["sites"].values())
    done = run(signals, NOISED | {"budget-down": int(0.8 * used)})
    assert not closed(done)
    assert (done.out / "model/model.json").exists()
