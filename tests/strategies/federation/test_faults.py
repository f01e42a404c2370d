"""Sites that are odd, late, broken or hostile."""

import random
import shutil

import numpy as np
import pytest
from flwr.proto.node_pb2 import NodeInfo

from client_app.site import Site
from fedsift import protocol
from fedsift.deploy.embedded import EmbeddedGrid
from fedsift.errors import RunError, UserError
from fedsift.storage.models import open_model
from fedsift.values import Signature
from server_app.catalogue import BUILT_IN
from tests.support.data import write_images, write_signals, write_site
from tests.support.runs import TINY, meddling, request_in, run

pytestmark = pytest.mark.usefixtures("narrow")
BATCH_NORM = "tests.support.models:batch_norm"


@pytest.mark.parametrize("codec", ["none", "int4"])
def test_batch_norm_buffers_are_averaged_and_the_counter_survives(signals, codec):
    write_site(signals / "s0.npz", 0, n=120)  # 96 to train on: three batches where others have two
    settings = {"encoder": BATCH_NORM, "rounds": 1, "epochs": 1, "codec": codec}
    shared = open_model(run(signals, strategy="fedavg", **settings).out / "sites/s1/model")
    local = run(signals, strategy="local", **settings)
    own = [open_model(local.out / f"sites/s{i}/model").origin.weights["acc"] for i in range(4)]
    sizes = [site["n_train"] for site in local.summary["sites"].values()]
    expected = np.average([each["body.3.running_mean"] for each in own], axis=0, weights=sizes)
    assert shared.origin.weights["acc"]["body.3.running_mean"] == pytest.approx(expected, abs=1e-6)
    counter = shared.origin.weights["acc"]["body.3.num_batches_tracked"]
    assert (counter.shape, counter.dtype, int(counter)) == ((), np.int64, 2)


def filled(value):
    return lambda blob: np.full(len(blob) // 4, value, "f4").tobytes()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (filled(np.nan), "NaN or infinity"),
        (filled(np.inf), "NaN or infinity"),
        (lambda blob: blob[:-8], "shapes need"),
        (filled(1e6), "absurdly large"),
        (lambda blob: 3 * blob, "over the"),
    ],
)
def test_a_bad_update_is_reported_and_never_averaged(signals, spoil, cause):
    def sending(change):
        def meddle(request, answer):
            if not isinstance(request, protocol.Offer):
                return answer()
            bids = protocol.Bids.unpack(answer())
            return bids.but(updates=change(bids.updates))

        return run(signals, strategy="fedavg", rounds=1, epochs=1, grid=meddling(meddle, only=1))

    bad = sending(lambda updates: {part: spoil(blob) for part, blob in updates.items()})
    assert bad.troubles and all(t["site"] == "s1" and cause in t["cause"] for t in bad.troubles)
    assert cause in (bad.out / "report.html").read_text()
    without = sending(lambda _: {})
    np.testing.assert_equal(*(r.state.parts["acc"].encoders[0].weights for r in (bad, without)))


def test_a_diverging_encoder_does_not_stop_the_run(signals):
    done = run(signals, strategy="mfedmc", optimizer="sgd", learning_rate=1e12)
    assert done.summary["accuracy"] is not None
    assert all(np.isfinite(a).all() for a in done.state.parts["acc"].encoders[0].weights.values())


def without_moments(blob):
    sent = protocol.Signatures.unpack(blob).contributions
    return protocol.Signatures(contributions={name: sent[name].but(moments=None) for name in sent})


@pytest.mark.parametrize(
    ("kind", "reply", "cause"),
    [
        (protocol.Offer, lambda _: b"\xc1 nonsense", "not a valid Bids"),
        (
            protocol.Offer,
            lambda b: protocol.Bids.unpack(b).but(bids={}, updates={"acc": b"1"}),
            "unasked",
        ),
        (
            protocol.Close,
            lambda b: protocol.Closed(scores=protocol.Closed.unpack(b).scores.but(correct=999)),
            "do not add up",
        ),
        (protocol.Sign, without_moments, "does not fit"),
    ],
)
def test_malformed_and_unasked_replies_are_refused(signals, kind, reply, cause):
    def meddle(request, answer):
        return reply(answer()) if isinstance(request, kind) else answer()

    done = run(signals, grid=meddling(meddle, only=2))
    assert any(t["site"] == "s2" and cause in t["cause"] for t in done.troubles)
    assert done.summary["accuracy"] > 0.8


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"strategy": "mfedmc"},
        {"strategy": "fmcl", "encoder": BATCH_NORM},
        {"strategy": "pacfl"},
    ],
)
def test_degenerate_sites_do_not_stop_the_run(signals, settings):
    write_site(signals / "one-class.npz", 5, classes=[1])
    write_site(signals / "one-sample.npz", 6, n=1)
    write_site(signals / "no-test.npz", 7, n=33, split=np.array(["train"] * 33))  # 32 + 1
    write_site(signals / "no-gyro.npz", 8, gyro=np.full((45, 32, 2), np.nan))
    done = run(signals, **settings)
    sites = done.summary["sites"]
    assert sites["one-sample"]["accuracy"] is sites["no-test"]["alone_accuracy"] is None
    assert sites["one-class"]["accuracy"] == 1
    assert not done.troubles
    tiny = done.state.members["one-sample"]
    assert not tiny.contributions and not tiny.profile.moments


@pytest.mark.parametrize("strategy", ["sift", "fmcl", "mfedmc"])
def test_a_federation_of_one_sample_runs(tmp_path, strategy):
    write_site(tmp_path / "data" / "only.npz", 0, n=1)
    assert run(tmp_path / "data", strategy=strategy).summary["accuracy"] is None


def test_class_folders_are_matched_by_name(tmp_path):
    done = run(
        write_images(tmp_path / "data"), embedder=TINY, strategy="fedavg", fusion="sum", rounds=5
    )
    assert done.summary["classes"] == ["blue", "green", "red"]
    assert done.summary["accuracy"] == 1


@pytest.mark.parametrize("strategy", ["sift", "fmcl", "mfedmc"])
def test_node_ids_and_the_order_of_replies_change_nothing(signals, strategy):
    class Shuffled(EmbeddedGrid):
        def __init__(self, nodes):
            super().__init__({random.getrandbits(60): node for node in nodes.values()})

        def pull_messages(self, message_ids):
            return super().pull_messages(random.sample(list(message_ids), min(3, len(message_ids))))

    first, second = (run(signals, strategy=strategy, grid=g) for g in (EmbeddedGrid, Shuffled))
    assert first.summary == second.summary
    np.testing.assert_equal(*(r.state.parts["acc"].encoders[0].weights for r in (first, second)))
    assert run(signals, strategy=strategy, seed=1).summary != first.summary


def test_a_repeated_message_changes_nothing(signals):
    twice = run(signals, rounds=4, grid=meddling(lambda _, answer: answer() and answer()))
    once = run(signals, rounds=4)
    np.testing.assert_equal(
        *(open_model(r.out / "sites/s1/model").origin.weights for r in (once, twice))
    )


@pytest.mark.parametrize("strategy", BUILT_IN)
def test_test_samples_steer_nothing(tmp_path, strategy):
    split = np.array(["train"] * 36 + ["test"] * 9)
    clean = write_signals(tmp_path / "clean", 2, split=split)
    for path in clean.iterdir():
        arrays = dict(np.load(path))
        arrays["acc"][36:] *= -7
        arrays["label"][36:] = "run"
        write_site(tmp_path / "spoiled" / path.name, 0, **arrays)
    runs = [run(tmp_path / name, strategy=strategy, epochs=1) for name in ("clean", "spoiled")]
    models = [each.out / "sites/s0/model/model.json" for each in runs]
    assert runs[0].summary["confusion"] != runs[1].summary["confusion"]
    assert models[0].read_text() == models[1].read_text()


def test_a_slow_site_misses_rounds_and_catches_up(signals):
    def slow(request, answer):
        reply = answer()  # the site does the work; only its answer is late
        return None if getattr(request, "round", 0) in (2, 3) else reply

    done = run(signals, rounds=6, deadline=0.05, grid=meddling(slow, only=0))
    assert [entry["answered"] for entry in done.history] == [4, 4, 3, 3, 4, 4, 4, 4]
    held = open_model(done.out / "sites/s0/model").origin.weights["acc"]
    np.testing.assert_equal(held, done.state.parts["acc"].encoders[0].published)


def test_without_a_quorum_the_run_fails_and_can_be_resumed(signals):
    silent = meddling(
        lambda request, answer: None if getattr(request, "round", 0) == 2 else answer()
    )
    with pytest.raises(RunError, match="Too few sites answered after round 1"):
        run(signals, out="out", rounds=3, deadline=0.05, grid=silent)
    assert run(signals, out="out", rounds=3, resume=True).summary == run(signals, rounds=3).summary


def changing(change, at):
    """A grid whose nodes are changed by `change(nodes)` once round `at` has been offered."""

    class Changing(EmbeddedGrid):
        done = False

        def push_messages(self, messages):
            self.due = any(getattr(request_in(m), "round", 0) == at for m in messages)
            return super().push_messages(messages)

        def get_node_ids(self):
            if getattr(self, "due", False) and not self.done:
                self.done = True
                change(self.nodes)
            return super().get_node_ids()

    return Changing


def late(position):
    def grid(nodes):
        key = list(nodes)[position]
        node = nodes.pop(key)
        return changing(lambda nodes: nodes.update({key: node}), at=1)(nodes)

    return grid


@pytest.mark.parametrize("config", [{}, {"strategy": "fmcl", "fmcl.k": 2}])
def test_a_late_joiner_is_placed_without_regrouping(tmp_path, config):
    data = write_signals(tmp_path / "data", 8, odd={"turned": True})
    done = run(data, config, rounds=3, wait=0.1, grid=late(7))
    assert done.summary["groups"]["acc"] == [["s0", "s2", "s4", "s6"], ["s1", "s3", "s5", "s7"]]
    assert [entry["answered"] for entry in done.history] == [7, 7, 8, 8, 8]
    assert {row["site"] for row in done.ledger(round=2, purpose="signature")} == {"s7"}


def test_a_late_joiners_unknown_class_is_refused_by_name(signals):
    write_site(signals / "s3.npz", 3, label=np.array(["swim"] * 45))
    done = run(signals, wait=0.1, grid=late(3))
    assert done.troubles == [
        {"site": "s3", "kind": "was turned away", "cause": "the run has no class 'swim'"}
    ]
    assert "s3" not in done.summary["sites"]


def test_a_site_that_restarts_under_a_new_id_loses_nothing(signals):
    restart = changing(lambda nodes: nodes.update({99: nodes.pop(next(iter(nodes)))}), at=2)
    assert run(signals, rounds=4, grid=restart).summary == run(signals, rounds=4).summary


def test_a_site_that_lost_its_store_is_enrolled_again(signals):
    wipe = changing(lambda _: shutil.rmtree("out/sites/s1"), at=1)
    done = run(signals, out="out", rounds=4, grid=wipe)
    assert [entry["answered"] for entry in done.history] == [4, 4, 3, 4, 4, 4]
    held = open_model(done.out / "sites/s1/model").origin.weights["acc"]
    np.testing.assert_equal(held, done.state.parts["acc"].encoders[0].published)


def test_a_site_cannot_pose_as_another(signals):
    class Registered(EmbeddedGrid):
        def get_nodes(self):
            names = ["s0", "s1", "s2", "mallory"]
            return [NodeInfo(node_id=i, name=n) for i, n in zip(self.nodes, names, strict=True)]

    done = run(signals, wait=0.1, grid=Registered)
    assert sorted(done.summary["sites"]) == ["s0", "s1", "s2"]
    assert done.troubles[0]["site"] == "mallory"


def test_sites_with_different_embedders_are_refused(tmp_path):
    def other(request, answer):
        description = protocol.Description.unpack(answer())
        description.profile.modalities["image"].embedder = "another"
        return description

    with pytest.raises(UserError, match="embedders or preprocessing are not the same"):
        run(write_images(tmp_path / "data"), embedder=TINY, grid=meddling(other, only=1))


def test_a_broken_embedder_ends_a_simulation_at_once(tmp_path):
    with pytest.raises(UserError, match="could not start: TypeError"):
        run(write_images(tmp_path / "data"), embedder=BATCH_NORM)


@pytest.mark.parametrize("resume", [False, True])
def test_sites_that_all_fail_to_describe_themselves_end_a_simulation_at_once(signals, resume):
    asked = []
    if resume:
        run(signals, out="out", rounds=1)
    with pytest.raises(RunError, match="4 sites could not start"):
        run(
            signals,
            out="out",
            resume=resume,
            wait=3,
            grid=meddling(lambda r, _: asked.append(r) or b"?"),
        )
    assert len(asked) == 4


def test_a_signature_names_each_class_once():
    with pytest.raises(ValueError, match="one count per class"):
        Signature(vectors=np.ones((3, 2)), classes=[0, 0, 1], counts=[5, 5])


def test_the_text_of_an_exception_stays_at_the_site(signals, monkeypatch):
    def fail(self, request):
        raise KeyError("patient Doe")

    monkeypatch.setattr(Site, "_offer", fail)
    with pytest.raises(RunError, match="failed with KeyError") as raised:
        run(signals)
    assert "Doe" not in str(raised.value)
