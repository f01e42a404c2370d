"""A strategy's half at the site, and the four strategies that stand on it."""

import json

import numpy as np
import pytest

from fedsift import protocol
from fedsift.common.references import reference_to
from fedsift.errors import UserError
from fedsift.storage.checkpoint import GroupWeights, PartState
from fedsift.storage.models import open_model
from fedsift.values import JOINT
from server_app.catalogue import BUILT_IN
from strategies import BaseRecipe, Part, Strategy
from strategies.maths.averaging import norm
from tests.strategies.rounds.test_budgets import least, sent_log
from tests.support.data import CLASSES, waves, write_signals, write_site
from tests.support.runs import ROOT, Outputs, cli, meddling, run

pytestmark = pytest.mark.usefixtures("narrow")


def shared(done, part="acc"):
    return done.state.parts[part].encoders[0].weights


def distance(first, second):
    return norm({name: first[name] - second[name] for name in second})


def small_part():
    weights = {"w": np.zeros((1, 2), "f4"), "running_mean": np.zeros(1, "f4")}
    state = PartState(members={"a": 0, "b": 0}, encoders=[GroupWeights(weights=weights)])
    return Part("acc", state, bits=32)


@pytest.fixture
def skewed(tmp_path):
    """Tables on which sites disagree, so that their local steps drift apart."""
    rng = np.random.default_rng(0)
    for site, mix in enumerate([(0.9, 0.05, 0.05), (0.05, 0.9, 0.05), (0.2, 0.2, 0.6)]):
        labels = rng.choice(3, 100, p=mix)
        table = (1 + site) * rng.normal(size=(100, 3)) + np.eye(3)[labels]
        arrays = {"acc": table, "gyro": None, "label": labels, "split": ["train"] * 100}
        write_site(tmp_path / "skewed" / f"s{site}.npz", 0, **arrays)
    return tmp_path / "skewed"


def test_scaffold_reaches_the_pooled_optimum_that_fedavg_drifts_from(skewed, tmp_path):
    sites = [np.load(path) for path in sorted(skewed.iterdir())]
    pooled = {key: np.concatenate([site[key] for site in sites]) for key in sites[0]}
    write_site(tmp_path / "pooled/all.npz", 0, gyro=None, **pooled)
    settings = {"encoder": "head", "epochs": 1, "rounds": 25, "min_class_size": 1}
    best = shared(run(tmp_path / "pooled", strategy="fedavg", **settings))
    gaps = [
        distance(shared(run(skewed, strategy=s, **settings)), best) for s in ("scaffold", "fedavg")
    ]
    assert gaps[0] < gaps[1] / 5


def test_ditto_shares_what_fedavg_does_and_predicts_with_a_personal_model(tmp_path):
    data = write_signals(tmp_path / "data", 3, n=90)
    write_site(data / "odd.npz", 9, n=90, shift=1)
    settings = {"encoder": "head", "fusion": "sum", "prior": "uniform", "rounds": 4}
    fedavg = run(data, strategy="fedavg", **settings)
    free, tied = (run(data, {"ditto.pull": p}, strategy="ditto", **settings) for p in (0.01, 100))
    np.testing.assert_equal(shared(free), shared(fedavg))
    assert free.bytes("up", purpose="encoder") == fedavg.bytes("up", purpose="encoder")
    accuracy = [done.summary["sites"]["odd"]["accuracy"] for done in (free, tied, fedavg)]
    assert accuracy[0] > 0.9 and max(accuracy[1:]) < 0.4


def test_fedbn_keeps_batch_norm_at_each_site_and_shares_the_rest(signals):
    labels = np.arange(45) % 3
    write_site(signals / "s1.npz", 1, acc=waves(np.random.default_rng(1), labels) + 9)
    sent = []
    done = run(signals, strategy="fedbn", grid=meddling(lambda _, a: sent.append(a()) or sent[-1]))
    first, second = done.weights("s0"), done.weights("s1")
    private = {name for name in first if ".norms." in name}
    assert len(private) == 15 and set(shared(done)) == set(first) - private
    assert not any(b"norms" in reply for reply in sent)
    for name in first:
        differs = name in private and "tracked" not in name
        assert np.array_equal(first[name], second[name]) != differs


@pytest.mark.parametrize("name", sorted(set(BUILT_IN) - {"harmony"}))
def test_both_halves_go_on_after_a_restart_and_a_repeated_message(two_sites, name):
    """Harmony is left out, since its second stage begins at a share of the first `rounds`."""
    run(two_sites, strategy=name, out="out", rounds=2)
    twice = meddling(lambda _, answer: answer() and answer())
    resumed = run(two_sites, strategy=name, out="out", rounds=3, resume=True, grid=twice)
    whole = run(two_sites, strategy=name, rounds=3)
    models = [open_model(done.out / "sites/s1/model") for done in (resumed, whole)]
    np.testing.assert_equal(*(model.origin.weights for model in models))


@pytest.mark.parametrize("way", ["up", "down"])
def test_a_recipes_arrays_are_in_the_ledger_and_bound_by_budgets(two_sites, way):
    settings = {"strategy": "scaffold", "encoder": "head", "rounds": 6}
    free = run(two_sites, **settings)
    head = 4 * 3 * 65  # three classes, with a narrow embedding and a bias
    assert free.bytes(way, site="s0", round=2, purpose="arrays", modality="acc") == head
    assert sum(e[f"bytes_{way}"] for e in sent_log(free.out, "s0")) == free.bytes(way, site="s0")
    budget = least(two_sites, way, **settings) + 7 * head
    tight = run(two_sites, {f"budget-{way}": budget}, **settings)
    assert 0 < tight.bytes(way, site="s0", purpose="arrays") <= 4 * head
    assert tight.bytes(way, site="s0") <= budget and not tight.troubles


def test_a_lost_reply_does_not_use_up_the_room_that_it_was_given(signals):
    def lost(request, answer):
        reply = answer()
        return None if isinstance(request, protocol.Offer) and request.round == 1 else reply

    settings = {"strategy": "scaffold", "encoder": "head", "rounds": 3, "deadline": 0.05}
    done = run(signals, budget_up="1MB", grid=meddling(lost, only=0), **settings)
    assert "s0" in done.history[3]["uploads"]["acc"]


@pytest.mark.parametrize("encoder", ["head", "cnn"])
def test_a_recipe_can_change_the_loss(signals, encoder):
    def training_on(change):
        class Own(Strategy):
            class Recipe(BaseRecipe):
                def train(self, task):
                    def loss(logits, targets, rows):
                        assert np.array_equal(targets.cpu().numpy(), task.targets[rows])
                        return -(logits.log_softmax(1) * change(targets)).sum(1).mean()

                    return task.fit(task.weights, loss=loss)

        return run(signals, strategy=reference_to(Own), **settings)

    settings = {"encoder": encoder, "fusion": "sum", "prior": "uniform", "epochs": 5}
    usual = shared(run(signals, strategy="fedavg", **settings))
    assert distance(shared(training_on(lambda t: t)), usual) < 0.02 * norm(usual)
    confusion = np.array(training_on(lambda t: t.roll(1, 1)).summary["confusion"])
    assert np.roll(confusion, -1, axis=1).trace() > 0.9 * confusion.sum()


def test_a_recipe_runs_under_a_joint_encoder_and_when_only_the_chosen_train(signals):
    class Counting(Strategy):
        class Recipe(BaseRecipe):
            def train(self, task):
                task.memory["times"] = task.memory.get("times", 0) + 1
                task.send({"times": task.memory["times"], "heard": task.received.get("round", 0)})
                still = {name: 0.0 if name.startswith("gyro/") else 1.0 for name in task.weights}
                return task.fit(task.weights, gradient=lambda _, g: {n: still[n] * g[n] for n in g})

        def plan(self):
            return super().plan().but(train="on-collect")

        def encoder_training(self):
            return super().encoder_training().but(joint="features")

        def select(self, round):
            return [bid for bid in round.bids if bid.site == "s0" or round.number == 3]

        def average(self, round, part, updates):
            super().average(round, part, updates)
            part.memory[round.number] = {u.site: u.arrays for u in updates}
            part.send(0, {"round": round.number})

    before, done = (run(signals, strategy=reference_to(Counting), rounds=n) for n in (0, 3))
    heard = done.state.parts[JOINT].memory[3]
    assert (heard["s0"], heard["s1"]) == ({"times": 3, "heard": 2}, {"times": 1, "heard": 2})
    assert distance(shared(before, "gyro"), shared(done, "gyro")) == 0
    assert distance(shared(before), shared(done)) > 0


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ({"w": np.zeros((1, 2))}, "'running_mean' is missing"),
        ({"w": np.zeros(2), "running_mean": np.zeros(1)}, r"shape \(2,\), not \(1, 2\)"),
        ({"w": [[0, np.nan]], "running_mean": [0]}, "'w' holds NaN"),
        ({"w": [[0, 1e39]], "running_mean": [0]}, "too large"),
        ({"w": [[0, 0]], "running_mean": [0], "v": [0]}, "there is no 'v'"),
        (np.zeros(3), "a dict of arrays"),
    ],
)
def test_a_wrong_step_is_refused_and_moves_nothing(step, cause):
    part = small_part()
    with pytest.raises(UserError, match=cause):
        part.move(0, step)
    with pytest.raises(UserError, match="has no group -1"):
        part.move(-1, part.weights(0))
    np.testing.assert_equal(part.weights(0), small_part().weights(0))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda task: task.memory.update(seen={1, 2}) or task.weights, "task.memory .* a set"),
        (lambda task: None, "Recipe.train returned .* not a NoneType"),
        (lambda task: task.fit({}), "task.fit was given .* missing"),
        (lambda task: task.fit(task.weights, gradient=lambda w, g: {}), "gradient hook"),
        (lambda task: task.send({"names": CLASSES}), "task.send .* 'names'"),
    ],
)
def test_a_recipes_mistake_is_named(signals, mistake, message):
    class Mistaken(Strategy):
        class Recipe(BaseRecipe):
            def train(self, task):
                return mistake(task)

    with pytest.raises(UserError, match=message):
        run(signals, strategy=reference_to(Mistaken), encoder="head")


def test_memory_that_cannot_be_stored_is_named_before_the_checkpoint(signals):
    class Forgetful(Strategy):
        def average(self, round, part, updates):
            part.memory["updates"] = updates

    with pytest.raises(UserError, match="memory of 'acc': it holds a Update"):
        run(signals, strategy=reference_to(Forgetful), encoder="head", out="out")
    assert run(
        signals, strategy=reference_to(Forgetful), encoder="head", out="out", resume=True, rounds=0
    )


def test_only_an_installed_recipe_runs_without_consent(signals):
    class Own(Strategy):
        class Recipe(BaseRecipe):
            pass

    settings = {"owners": [{"allow-code": False}], "encoder": "head"}
    assert not run(signals, strategy="ditto", **settings).troubles
    with pytest.raises(UserError, match=r"Own\.Recipe'. To agree, set allow-code=true"):
        run(signals, strategy=reference_to(Own), **settings)


def test_the_worked_example_runs_from_a_study(signals, tmp_path, capsys):
    study = tmp_path / "idea"
    study.mkdir()
    source = (ROOT / "docs/examples/balanced.py").read_text()
    assert source.partition('"""\n\n')[2] in (ROOT / "docs/strategies.md").read_text()
    (study / "balanced.py").write_text(source)
    assert cli(capsys, "init", study, "--data", signals, "--strategy=balanced:Balanced")[0] == 0
    assert cli(capsys, "run", study, "--rounds=3", "--set=encoder=head")[0] == 0
    done = Outputs(study / "out")
    assert done.state.parts["acc"].memory["counts"].tolist() == [48, 48, 48]
    assert done.summary["accuracy"] > 0.9


def test_a_subclass_takes_its_parents_options(signals, tmp_path, capsys):
    study = tmp_path / "idea"
    assert cli(capsys, "init", study, "--data", signals, "--set=rounds=1")[0] == 0

    def uploads(out, *sets):
        flags = ["--strategy=custom:Custom", f"--out={out}", *(f"--set={each}" for each in sets)]
        assert cli(capsys, "run", study, *flags)[0] == 0
        entry = json.loads((tmp_path / out / "history.jsonl").read_text().splitlines()[1])
        return sum(map(len, entry["uploads"].values()))

    assert uploads("usual") == 2
    assert uploads("parent", "sift.share=1") == 8
    assert uploads("own", "sift.share=1", "custom.share=0.5") == 4
