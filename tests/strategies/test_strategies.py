"""Each strategy's defining behaviour."""

import numpy as np
import pytest

import fedsift
from fedsift.errors import UserError
from fedsift.protocol import Bids
from fedsift.storage.models import open_model
from fedsift.values import JOINT
from server_app.catalogue import BUILT_IN
from strategies import Bid, MFedMC, Round
from strategies.maths.averaging import norm
from tests.support.data import waves, write_images, write_signals, write_site
from tests.support.runs import TINY, meddling, run

pytestmark = pytest.mark.usefixtures("narrow")
HALVES = [["s0", "s2", "s4"], ["s1", "s3", "s5"]]


@pytest.fixture
def turned(tmp_path):
    return write_signals(tmp_path / "turned", 6, odd={"turned": True})


@pytest.fixture
def relabelled(tmp_path):
    return write_signals(tmp_path / "relabelled", 6, odd={"shift": 1}, gyro=None)


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_strategy_runs_when_a_site_lacks_a_modality(name, two_sites):
    write_site(two_sites / "s2.npz", 2, gyro=None)
    done = run(two_sites, strategy=name)
    assert not done.troubles
    assert done.bytes("up") == done.summary["bytes_up"]
    assert done.bytes("down", site="s2") == done.summary["sites"]["s2"]["bytes_down"]


def never_labelled(tmp_path, name, owners=()):
    """Accuracy on the class that each site has no training sample of, and so must be taught."""
    labels = np.arange(90) % 3
    for site in range(6):
        rng = np.random.default_rng(site)
        arrays = {m: rng.normal(size=(90, 3)) + 5 * np.eye(3)[labels] for m in ("acc", "gyro")}
        split = np.where(labels == site % 3, "test", "train")
        write_site(tmp_path / "data" / f"s{site}.npz", 0, n=90, split=split, **arrays)
    one_group = {f"{name}.k": 1} if "k" in BUILT_IN[name].Options.keys() else {}
    config = one_group | TEACHING.get(name, {})
    settings = {"strategy": name, "prior": "uniform", "rounds": 8, "epochs": 2}
    return run(tmp_path / "data", settings | config, owners=owners).summary["accuracy"]


TEACHING = {
    "cfl": {"cfl.small": 0.01},
    "ditto": {"ditto.pull": 3},
    "fedadam": {"fedadam.rate": 0.1},
    "fmcl-mfedmc": {"mfedmc.delta": 0.5},
    "mfedmc": {"mfedmc.delta": 1},
}
"""Settings under which these take in what other sites know. By default they keep more apart."""


@pytest.mark.parametrize("name", sorted(set(BUILT_IN) - {"local"}))
def test_every_strategy_learns_from_other_sites_and_not_when_sharing_is_off(name, tmp_path):
    assert never_labelled(tmp_path, name) > 0.8
    private = [{"private": "acc, gyro"}] * 6
    assert never_labelled(tmp_path, name, owners=private) < 0.5


def test_a_modality_is_weighed_by_the_samples_that_have_it(signals):
    gyro = waves(np.random.default_rng(0), np.arange(400) % 3, channels=2)
    gyro[2:] = np.nan
    write_site(signals / "s0.npz", 0, n=400, gyro=gyro, split=["train"] * 400)
    settings = {"encoder": "head", "rounds": 1, "min_class_size": 1}
    local, fedavg = (run(signals, strategy=name, **settings) for name in ("local", "fedavg"))
    own = [open_model(local.out / f"sites/s{i}/model").origin.weights for i in range(4)]
    for name, samples in (("acc", 400), ("gyro", 2)):
        mean = np.average([w[name]["weight"] for w in own], 0, [samples, 36, 36, 36])
        assert fedavg.state.parts[name].encoders[0].weights["weight"] == pytest.approx(
            mean, abs=1e-6
        )


def test_a_branch_is_not_averaged_with_sites_that_lack_its_modality(signals):
    for site in (1, 2, 3):
        write_site(signals / f"s{site}.npz", site, gyro=None)
    uploads = run(signals, strategy="mmfed", rounds=1).history[1]["uploads"]
    assert (uploads["gyro"], len(uploads[JOINT])) == (["s0"], 4)


@pytest.mark.parametrize("fusion", ["weighted", "linear", "forest", "sum"])
def test_every_fusion_follows_the_prior(tmp_path, fusion):
    rng = np.random.default_rng(0)
    for site in range(2):
        labels = (rng.random(400) < 0.1) ^ site
        table = rng.normal(size=(400, 2)) + 1.0 * labels[:, None]
        write_site(tmp_path / "data" / f"s{site}.npz", 0, acc=table, gyro=None, label=labels)
    labels = np.arange(2000) % 2
    balanced = {"acc": rng.normal(size=(2000, 2)) + labels[:, None]}
    rare = {}
    for prior in ("local", "uniform"):
        done = run(tmp_path / "data", strategy="fedavg", fusion=fusion, prior=prior, rounds=4)
        found = fedsift.load(done.out / "sites/s0/model").predict(balanced)
        rare[prior] = found.probabilities[:, 1].mean()
    assert rare["local"] < 0.3 and rare["uniform"] == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("encoder", ["cnn", "head"])
def test_fmcl_with_one_group_is_fedavg(signals, encoder):
    fmcl = run(signals, {"fmcl.k": 1}, strategy="fmcl", encoder=encoder)
    fedavg = run(signals, strategy="fedavg", encoder=encoder)
    np.testing.assert_equal(
        *(each.state.parts["acc"].encoders[0].weights for each in (fmcl, fedavg))
    )
    assert fmcl.summary["auc"] == fedavg.summary["auc"]


def test_fmcl_groups_each_modality_once(turned):
    done = run(turned, {"fmcl.k": 2}, strategy="fmcl")
    assert done.summary["groups"]["acc"] == HALVES != done.summary["groups"]["gyro"]
    assert {row["round"] for row in done.ledger(purpose="signature")} == {"0"}
    first, second = done.state.parts["acc"].encoders
    assert not np.array_equal(first.weights["last.weight"], second.weights["last.weight"])


def test_local_sends_no_encoder(signals):
    done = run(signals, strategy="local")
    assert (
        done.bytes("up", purpose="encoder") == done.bytes("down", purpose="encoder", round=2) == 0
    )


def test_mfedmc_sends_only_the_chosen_encoder(signals):
    losses = []

    def listen(request, answer):
        if type(request).__name__ == "Offer":
            losses.append(Bids.unpack(blob := answer()))
            return blob
        return answer()

    done = run(signals, strategy="mfedmc", rounds=1, grid=meddling(listen))
    assert not any(bids.updates for bids in losses)
    (sent,) = [row for row in done.ledger(purpose="encoder") if row["bytes_up"] != "0"]
    assert done.history[1]["uploads"] == {sent["modality"]: [sent["site"]]}
    versions = {name: part.encoders[0].version for name, part in done.state.parts.items()}
    assert versions == {"acc": 0, "gyro": 0} | {sent["modality"]: 1}


def bid(site, modality, loss=1.0, impact=0.0, size=10, waited=1, group=0):
    return Bid(site, modality, group, 10, size, loss, impact, 0.0, waited)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [("a", "x")]),  # b offers the lowest loss, but a has the lowest mean
        ({"sites": "highest-loss"}, [("c", "y")]),
        ({"delta": 0.67}, [("a", "x"), ("b", "x")]),
        ({"gamma": 2}, [("a", "x"), ("a", "y")]),
        ({"impact-weight": 0, "recency-weight": 0}, [("a", "y")]),
        ({"staleness-weight": 0.9}, [("c", "y")]),
        ({"allowed": "b: y; a: y"}, [("a", "y")]),
    ],
)
def test_mfedmc_selection(options, expected):
    bids = [
        *(bid("a", "x", 0.5, impact=2, size=20, waited=2), bid("a", "y", 0.1, impact=1)),
        *(bid("b", "x", 0.4, impact=2), bid("b", "y", 0.9, impact=1)),
        bid("c", "y", 2.0, waited=4),
    ]
    strategy = MFedMC({f"mfedmc.{key}": value for key, value in options.items()})
    chosen = strategy.select(Round(4, bids, np.random.default_rng(0)))
    assert [(each.site, each.modality) for each in chosen] == expected


def test_mfedmc_resets_recency_on_an_offer_that_is_not_taken():
    strategy, memory = MFedMC({"mfedmc.impact-weight": 0.1}), {}
    for number, loss in ((1, 9.0), (2, 0.1)):  # b is passed over, and then chosen
        bids = [bid("a", "x"), *(bid("b", m, loss, m == "x", waited=number) for m in "xy")]
        chosen = strategy.select(Round(number, bids, np.random.default_rng(0), memory))
    assert [(each.site, each.modality) for each in chosen] == [("b", "y")]


@pytest.mark.parametrize(
    ("allowed", "hint"), [("s0: giro", "'gyro'"), ("S1: acc", "'s1'"), ("acc", "Write it as")]
)
def test_a_typo_in_what_mfedmc_allows_is_an_error(signals, allowed, hint):
    with pytest.raises(UserError, match=hint):
        run(signals, {"mfedmc.allowed": allowed}, strategy="mfedmc")


@pytest.mark.parametrize("option", ["sites", "modalities"])
def test_mfedmc_random_ablations_vary(option):
    bids = [bid(s, m, loss=i, impact=j) for i, s in enumerate("abc") for j, m in enumerate("xy")]
    strategy = MFedMC({f"mfedmc.{option}": "random"})
    rounds = (Round(1, bids, np.random.default_rng(seed)) for seed in range(20))
    assert len({strategy.select(each)[0] for each in rounds}) > 1


@pytest.mark.parametrize("name", ["sift", "fedavg"])
def test_the_codec_shrinks_both_directions(signals, name):
    plain, small = (run(signals, strategy=name, codec=c, rounds=4) for c in ("none", "int4"))
    for way in ("up", "down"):
        sizes = [each.bytes(way, purpose="encoder", round=3) for each in (plain, small)]
        assert sizes[0] > 6 * sizes[1] > 0
    assert small.summary["accuracy"] >= plain.summary["accuracy"] - 0.06


@pytest.mark.parametrize("encoder", ["cnn", "head"])
def test_fedprox_stays_nearer_the_shared_weights(two_sites, encoder):
    def weights(rounds, **config):
        done = run(two_sites, config, rounds=rounds, encoder=encoder, epochs=5)
        return done.state.parts["acc"].encoders[0].weights

    start = weights(0, strategy="fedavg")
    free, held = (weights(1, **{"strategy": "fedprox", "fedprox.mu": mu}) for mu in (0, 100))
    np.testing.assert_equal(free, weights(1, strategy="fedavg"))
    moved = [norm({k: each[k] - start[k] for k in start}) for each in (free, held)]
    assert moved[1] < moved[0] / 2
    if encoder == "head":  # where the default must not be lost beside the head's own penalty
        assert norm(weights(1, strategy="fedprox")) < 0.8 * moved[0]


def test_cfl_splits_sites_that_pull_apart_and_no_others(relabelled, signals):
    assert (
        run(relabelled, strategy="cfl", encoder="head", rounds=6).summary["groups"]["acc"] == HALVES
    )
    assert len(run(signals, strategy="cfl", encoder="head", rounds=6).summary["groups"]["acc"]) == 1


def test_ifca_sends_every_candidate_and_sites_sort_themselves(relabelled):
    done = run(relabelled, {"ifca.k": 4}, strategy="ifca", encoder="head", rounds=4)
    assert all(any(set(g) <= set(half) for half in HALVES) for g in done.summary["groups"]["acc"])
    one_upload = done.bytes("up", site="s0", round=1, purpose="encoder")
    assert done.bytes("down", site="s0", round=0, purpose="encoder") == 4 * one_upload


@pytest.mark.parametrize("name", ["pacfl", "fecfl"])
@pytest.mark.parametrize("embedder", [True, False])
def test_label_free_signatures_group_by_what_the_images_show(tmp_path, name, embedder):
    data = write_images(tmp_path / "data", {"a": [0], "b": [2], "c": [0], "d": [2]})
    options = {f"{name}.embedder": embedder, f"{name}.k": 2}
    done = run(data, options, strategy=name, embedder=TINY, rounds=1)
    assert done.summary["groups"]["image"] == [["a", "c"], ["b", "d"]]
    signature = done.state.members["a"].contributions["image"].signature
    assert not signature.classes
    assert (signature.vectors.shape[1] == 12) == embedder


@pytest.mark.parametrize(
    ("name", "key", "shape"),
    [
        ("fl-fd", "body.layers.0.weight", (32, 5 * 8)),
        ("mmfed", "weight", (3, 96)),
        ("fedmultimodal", "weight", (3, 6)),
    ],
)
def test_joint_encoders_fuse_at_their_depth_and_go_up_whole(signals, name, key, shape):
    write_site(signals / "s3.npz", 3, gyro=None)
    done = run(signals, strategy=name, rounds=1)
    assert done.state.parts[JOINT].encoders[0].weights[key].shape == shape
    assert done.bytes("up", site="s3", purpose="encoder") == done.bytes(
        "up", site="s0", purpose="encoder"
    )


def test_flash_uploads_one_part_per_site(signals):
    rounds = [entry["uploads"] for entry in run(signals, strategy="flash", rounds=4).history[1:-1]]
    assert all(
        sorted(s for sites in r.values() for s in sites) == ["s0", "s1", "s2", "s3"] for r in rounds
    )
    assert {part for uploads in rounds for part in uploads} == {JOINT, "acc", "gyro"}


def test_harmony_shares_branches_first_and_then_only_the_joint_layer(turned):
    done = run(turned, {"harmony.k": 2}, strategy="harmony", rounds=4)
    assert [sorted(e["uploads"]) for e in done.history[1:-1]] == [["acc", "gyro"]] * 2 + [
        [JOINT]
    ] * 2
    assert len(done.summary["groups"][JOINT]) == 2
