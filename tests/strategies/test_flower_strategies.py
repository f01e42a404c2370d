"""Flower's own aggregating strategies, by `module:Class`."""

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord
from flwr.serverapp import strategy as flower

from fedsift.common.records import storable
from fedsift.common.references import reference_to
from fedsift.errors import UserError
from fedsift.storage.checkpoint import GroupWeights, PartState
from server_app.catalogue import configure
from strategies import FMCL, FlowerAggregation, Part, Round, Update
from tests.support.runs import run

pytestmark = pytest.mark.usefixtures("narrow")
FLOWER = "flwr.serverapp.strategy:"


def after(name, options, *rounds, groups=None):
    """Each group's weight and running variance, which start at 1, after rounds of sites' steps.

    Each round has a new strategy and a memory that went through a checkpoint, as after a restart.
    """
    sites = [f"s{index}" for index in range(len(rounds[0]))]
    groups = groups or [0] * len(sites)
    weights = {"w": np.ones(1, "f4"), "running_var": np.ones(1, "f4")}
    encoders = [GroupWeights(weights=weights) for _ in set(groups)]
    part = Part(
        "acc", PartState(members=dict(zip(sites, groups, strict=True)), encoders=encoders), 32
    )
    for number, steps in enumerate(rounds, 1):
        differences = [dict.fromkeys(weights, np.array([step], "f4")) for step in steps]
        updates = [Update(site, 5, d.copy) for site, d in zip(sites, differences, strict=True)]
        configure({"strategy": name} | options).average(Round(number, [], None), part, updates)
        part.memory = storable(part.memory)
    return [array.item() for group in set(groups) for array in part.weights(group).values()]


@pytest.mark.parametrize(
    ("name", "options", "step"),
    [
        ("FedAvg", {}, 22),
        ("FedMedian", {}, 2),
        ("FedTrimmedAvg", {}, 3),
        ("FedTrimmedAvg", {"fedtrimmedavg.beta": "0.4"}, 2),
        ("Krum", {"krum.num-malicious-nodes": 1}, 1),
        ("MultiKrum", {"multikrum.num-malicious-nodes": 1, "multikrum.num-nodes-to-select": 3}, 1),
    ],
)
def test_robust_rules_give_what_is_worked_out_by_hand(name, options, step):
    assert after(FLOWER + name, options, [0, 1, 2, 6, 101]) == pytest.approx([1 + step] * 2)


def test_momentum_outlives_a_restart_and_belongs_to_one_group():
    options = {"fedavgm.server-momentum": 0.5}
    moved = after(FLOWER + "FedAvgM", options, [2, 8], [0, 0], groups=[0, 1])
    assert moved == pytest.approx([1 + 2 + 1, 1 + 2, 1 + 8 + 4, 1 + 8])


def test_yogi_moves_weights_and_only_averages_batch_norms_statistics():
    options = {"eta": 0.1, "beta-1": 0.5, "beta-2": 0.75, "tau": 1e-9}
    moved = after(FLOWER + "FedYogi", {f"fedyogi.{k}": v for k, v in options.items()}, [2], [0])
    # m is 1 and then 0.5. v is 1, and Yogi keeps it there after a step of zero.
    assert moved == pytest.approx([1 + 0.1 + 0.05, 1 + 2])


@pytest.mark.parametrize("name", ["fedadam", FLOWER + "FedAdam"])
def test_fedadam_takes_adams_steps(name):
    options = {"rate": 0.1, "beta1": 0.5, "beta2": 0.75, "tau": 1e-9}
    moved = after(name, {f"fedadam.{k}": v for k, v in options.items()}, [2], [0])
    rates = [0.1 * (1 - 0.75**t) ** 0.5 / (1 - 0.5**t) for t in (2, 3)]
    assert moved == pytest.approx([1 + rates[0] + rates[1] * 0.5 / 0.75**0.5, 1 + 2])


def test_flowers_fedavg_is_ours_with_batch_norm_too(two_sites, caplog):
    ours, flowers = (
        run(two_sites, strategy=name, encoder="batch-norm", rounds=1).weights("s0")
        for name in ("fedavg", FLOWER + "FedAvg")
    )
    for name, array in ours.items():
        assert flowers[name] == pytest.approx(array, abs=1e-6)
    assert "aggregate_train" not in caplog.text


def test_a_flower_strategy_is_a_part_like_any_other(signals):
    class Robust(FMCL, FlowerAggregation):
        def flower_strategy(self):
            return flower.FedMedian()

    settings = {"fmcl.k": 1, "encoder": "head", "rounds": 1}
    robust = run(signals, settings, strategy=reference_to(Robust)).weights("s0")["weight"]
    local = run(signals, settings, strategy="local")
    trained = [local.weights(f"s{site}")["weight"] for site in range(4)]
    assert robust == pytest.approx(np.median(trained, axis=0), abs=1e-6)


class Counts(flower.FedAvg):
    """Moves by the number of replies so far from the node that answers first."""

    def __init__(self):
        super().__init__()
        self.replies, self.total = {}, np.zeros(1)

    def aggregate_train(self, server_round, replies):
        for node in (reply.metadata.src_node_id for reply in replies):
            self.replies[node] = self.replies.get(node, 0) + 1
        self.total += self.replies[replies[0].metadata.src_node_id]
        return ArrayRecord({name: Array(self.total) for name in replies[0].content["arrays"]}), None


def test_a_subclass_keeps_its_state_and_can_tell_sites_apart():
    weight, _ = after(f"{__name__}:Counts", {}, [0, 0], [0, 0], [0, 0])
    assert weight == 1 + 2 + 3


@pytest.mark.parametrize(("beta", "trims"), [(0.2, False), (0.25, True)])
def test_a_rule_that_trims_nothing_of_so_few_sites_says_so(caplog, beta, trims):
    strategy = configure({"strategy": FLOWER + "FedTrimmedAvg", "fedtrimmedavg.beta": beta})
    strategy.check({site: ["acc"] for site in "abcd"}, complete=True)
    assert ("takes the plain mean of 4 sites" in caplog.text) != trims


class Draws(flower.FedAvg):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)


class Tells(flower.FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        config["rate"] = 0.1
        return super().configure_train(server_round, arrays, config, grid)


class Asks(flower.FedAvg):
    def aggregate_train(self, server_round, replies):
        return [reply.content["metrics"]["loss"] for reply in replies]


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        (FLOWER + "FedProx", {}, "Use the built-in fedprox"),
        (FLOWER + "QFedAvg", {}, "one step of plain descent"),
        (FLOWER + "FedXgbBagging", {}, "XGBoost's trees"),
        (FLOWER + "DifferentialPrivacyServerSideFixedClipping", {}, "Use sift with epsilon"),
        (FLOWER + "Strategy", {}, "messages of its own"),
        ("flwr.server.strategy:FedMedian", {}, "older API"),
        (FLOWER + "FedTrimmedAvg", {"fedtrimmedavg.beta": 0.7}, "must be in the range"),
        (FLOWER + "Krum", {"krum.malicious": 1}, "Did you mean 'krum.num-malicious-nodes'"),
        (FLOWER + "FedMedian", {"secure-sum": True}, "not sums that secure-sum"),
        (FLOWER + "Bulyan", {}, "cannot work with 2 sites"),
        (FLOWER + "Krum", {"krum.num-malicious-nodes": 1}, "cannot work with 2 sites"),
        (f"{__name__}:Draws", {}, "after a restart: it holds a Generator"),
        (f"{__name__}:Tells", {}, "tells sites 'rate'"),
        (f"{__name__}:Asks", {}, "fails on the sites' weights.*loss"),
    ],
)
def test_one_that_cannot_work_here_is_refused_with_the_reason(two_sites, name, options, cause):
    with pytest.raises(UserError, match=cause):
        run(two_sites, options, strategy=name)
