"""No patient can be read back from a run. Each test shows the leak too, with its guard off."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import fedsift
from benchmarks.rebuild import cases
from client_app import allowance
from fedsift import protocol
from fedsift.common.records import Record
from fedsift.errors import RunError, UserError
from fedsift.models.trees import Trees
from fedsift.storage.models import open_model
from strategies import Field, Sift, Statistic
from tests.support.data import waves, write_signals, write_site
from tests.support.machines import fleet, readings
from tests.support.patients import patients, write_patients
from tests.support.runs import cli, deployed, meddling, run
from tests.support.sheets import save, ward

GUARDED, UNGUARDED = {}, {"min-class-size": 1}
both_ways = pytest.mark.parametrize("guard", [GUARDED, UNGUARDED], ids=["guarded", "unguarded"])


def federation(name, first):
    """The first site, beside two ordinary wards."""
    for site, table in {"a": first, "b": ward(1), "c": ward(2)}.items():
        save(f"{name}/{site}/samples.csv", table)
    return name


def owners(guard, sites=3):
    return [guard] * sites


def heard(data, guard, **settings):
    """All that the first site sends, but for its test scores."""
    sent = []

    def keep(request, answer):
        reply = answer()
        if not isinstance(request, protocol.Close):
            sent.append(reply)
        return reply

    run(data, guard, grid=meddling(keep, only=0), owners=owners(guard, 4), **settings)
    return sent


# ---- Whole rows ----


@pytest.mark.parametrize("rows", [3, 10, 40, 120])
def test_a_table_sends_too_few_numbers_to_be_solved_for_its_rows(rows, tmp_path):
    sites = cases.with_others(cases.made_up(rows, rows), tmp_path / "data")
    attack = cases.in_a_run(sites, tmp_path / "run", GUARDED)
    assert attack.misfit() < 0.05 * rows  # its equations are the right ones, but for rounding
    assert attack.equations <= rows * 8 / 3
    by_chance = rows // 100  # guesses from the class means alone hit as many
    assert attack.on_sums(starts=1, steps=60).rebuilt <= by_chance


def test_unguarded_a_small_table_is_solved(tmp_path):
    table = cases.made_up(3, 0).assign(label=[0, 1, 1])
    attack = cases.in_a_run(
        cases.with_others(table, tmp_path / "data"), tmp_path / "run", UNGUARDED
    )
    assert attack.on_sums(starts=8, steps=100).rebuilt == 3


@pytest.mark.parametrize("rows", [12, 25, 400])
def test_anomalies_keep_to_the_same_count_and_no_fault_is_in_it(rows):
    def sent(level):
        faults = readings(0, 6, seed=1).assign(flow=level, label="fault")
        for name, table in (fleet(3) | {"a": pd.concat([readings(0, rows), faults])}).items():
            save(f"data-{level}/{name}/samples.csv", table)
        return heard(f"data-{level}", GUARDED, task="anomaly", rounds=0)

    description, *_, signatures, scores = replies = sent(70.0)
    assert replies == sent(90.0)
    profile = protocol.Description.unpack(description).profile
    contributions = protocol.Signatures.unpack(signatures).contributions.values()
    trials = protocol.Scores.unpack(scores).trials
    numbers = sum(part.numbers for part in [*profile.moments.values(), *contributions])
    assert numbers + np.count_nonzero(trials) <= profile.n_train * 4 / 3
    assert rows < 400 or trials.sum(axis=1).max() == 200


class Everything(Statistic):
    name = "everything"

    def fields(self, totals):
        return {("table", "rows"): Field((42, 2), 48, 2.0**-12)}

    def compute(self, site, totals):
        return {("table", "rows"): site.samples.columns["table"].values}


class Nosy(Sift):
    extra_statistics = (Everything,)


@pytest.mark.parametrize("values_per_number", [3, 1e-3])
def test_a_statistic_that_is_added_later_is_held_to_the_same_count(values_per_number, monkeypatch):
    monkeypatch.setattr(allowance, "VALUES_PER_NUMBER", values_per_number)
    data = federation("data", ward(0))
    sent = heard(data, GUARDED, strategy=f"{__name__}:Nosy", rounds=0)
    summands = [protocol.Summand.unpack(reply) for reply in sent if b"everything" in reply]
    assert any(summands[0].vector) == (values_per_number < 1)


@both_ways
def test_three_short_windows_cannot_be_solved_for(guard, tmp_path):
    rng, time = np.random.default_rng(0), np.linspace(0, 1, 16)
    signals = np.sin(rng.uniform(2, 6, (6, 1)) * time + rng.uniform(0, 6, (6, 1)))[..., None]
    labels = np.repeat([0, 1], 3)
    found, _ = cases.of_windows(signals.astype("f4"), labels, tmp_path, guard, steps=100)
    assert found.distance > 0.3 if guard is GUARDED else found.rebuilt >= 3


# ---- Small classes ----


def with_a_rare_class(lactate, rows=4, **columns):
    table = ward(0, **columns)
    table.loc[: rows - 1, ["label", "lactate"]] = "gangrene", lactate
    table.loc[: rows - 1, "lactate"] += np.arange(rows) / 10
    return table


@both_ways
@pytest.mark.parametrize("secure_sum", [False, True])
def test_a_class_of_four_patients_is_not_in_the_shared_model(guard, secure_sum):
    def shared(lactate):
        data = federation(f"data-{lactate}", with_a_rare_class(lactate))
        done = run(data, guard, owners=owners(guard), rounds=0, secure_sum=secure_sum)
        schema = open_model(done.out / "model").schema_
        answers = fedsift.load(done.out / "model").predict(ward(9).drop(columns="label"))
        return schema.moments["table"].mean, answers.probabilities

    (first_means, first), (second_means, second) = shared(2.0), shared(6.0)
    assert (first_means == second_means).all() == (guard is GUARDED)
    assert abs(first - second).max() < 0.03 if guard is GUARDED else abs(first - second).max() > 0.1


@pytest.mark.parametrize("are_one_patient", [True, False])
def test_six_visits_of_one_patient_count_as_one(are_one_patient):
    names = [f"p{0 if are_one_patient and row < 6 else row}" for row in range(60)]
    done = run(federation("data", with_a_rare_class(5.0, 6, group=names)), rounds=0)
    signature = done.state.members["a"].contributions["table"].signature
    assert len(signature.classes) == (2 if are_one_patient else 3)


@both_ways
@pytest.mark.parametrize("strategy", ["sift", "fedavg", "mfedmc"])
def test_a_class_of_one_sample_is_in_no_update(guard, strategy, narrow):
    def encoder(level):
        labels = np.r_[2, np.arange(29) % 2]
        acc = waves(np.random.default_rng(0), labels)
        acc[0] = level + acc[0] / 2
        data = write_signals(Path(f"data-{level}"), 2, n=30, gyro=None)
        write_site(data / "s0.npz", 0, acc=acc, gyro=None, label=labels, split=["train"] * 30)
        write_site(data / "s1.npz", 1, n=30, gyro=None, label=np.arange(30) % 3)
        settings = {"strategy": strategy, "encoder": "head", "rounds": 1, "sift.share": 1}
        done = run(data, guard | settings, owners=owners(guard, 2))
        return np.concatenate(
            [w.ravel() for w in done.state.parts["acc"].encoders[0].weights.values()]
        )

    assert np.array_equal(encoder(0), encoder(1)) == (guard is GUARDED)


def test_by_default_no_encoder_of_a_table_is_sent(narrow):
    data = write_signals(Path("data"), 3, n=90, gyro=None, lab=np.eye(3)[np.arange(90) % 3] + 1)
    for rounds, parts in [("auto", {"acc"}), (2, {"acc", "lab"})]:
        done = run(data, {"sift.share": 1}, rounds=rounds, accept="lab")
        assert {part for entry in done.history for part in entry.get("uploads", [])} == parts


# ---- Identifiers ----


@pytest.mark.parametrize(
    "name, values",
    [
        ("chart_no", np.random.default_rng(0).integers(10**3, 10**5, 60)),
        ("ref", np.random.default_rng(0).integers(10**6, 10**7, 60)),
        ("seq", 5000 + np.arange(60)),
    ],
)
def test_a_record_number_is_left_out_until_a_setting_asks_for_it(name, values):
    data = federation("data", ward(0, **{name: values}))
    for settings, is_read in [({}, False), ({"numbers": name}, True)]:
        model = open_model(run(data, settings, rounds=0).out / "model")
        assert (name in model.schema_.modalities["table"].channels) == is_read


def test_only_the_owner_can_have_a_record_number_read():
    data = federation("data", ward(0, mrn=10**6 + np.arange(60)))
    with pytest.raises(RunError, match="owner's settings do not allow"):
        run(data, owners=deployed(data), numbers="mrn", rounds=0, sites=3, wait=0.01)


@pytest.mark.parametrize("asked", [{"ignore": "gr*"}, {"epsilon": 11, "classes": "septic,stable"}])
def test_a_study_cannot_switch_the_smallest_sizes_off_by_another_setting(asked):
    data = federation("data", ward(0))
    with pytest.raises(RunError, match="owner's"):
        run(data, asked, owners=deployed(data), rounds=0, sites=3, wait=0.01)


def test_no_name_of_a_sample_or_a_patient_is_in_a_reply():
    ids, names = [f"scan-{row}" for row in range(60)], [f"Meier{row // 6}" for row in range(60)]
    sent = b"".join(heard(federation("data", ward(0, id=ids, pt_name=names, group=names)), GUARDED))
    assert b"lactate" in sent and b"scan-" not in sent and b"eier" not in sent


# ---- A site's own model ----


def test_a_leaf_has_five_patients_however_many_rows_one_has():
    rng = np.random.default_rng(0)
    whose = np.r_[np.zeros(30, int), 1 + np.arange(80) // 2]
    columns = rng.normal(size=(41, 3))[whose] + 0.01 * rng.normal(size=(110, 3))
    forest = Trees.extra(columns, np.eye(41, dtype=bool)[whose], whose, count=20, leaf=5)
    assert (forest.values > 0).sum(axis=1).min() == 5


@both_ways
def test_a_sites_model_holds_no_class_of_two_patients(guard):
    def answers(lactate):
        data = federation(f"data-{lactate}", with_a_rare_class(lactate, rows=2))
        model = fedsift.load(run(data, guard, rounds=0).out / "sites/a/model")
        return model.predict(ward(9).drop(columns="label")).probabilities

    assert (abs(answers(2.0) - answers(6.0)).max() < 0.03) == (guard is GUARDED)


def trees_in(value):
    if isinstance(value, Trees):
        yield value
    elif isinstance(value, Record | list | tuple):
        for part in vars(value).values() if isinstance(value, Record) else value:
            yield from trees_in(part)


@both_ways
def test_a_sites_model_shows_neither_a_patients_value_nor_who_was_in_it(guard):
    table = patients(0, 300).assign(split="train")
    table.loc[0, "age"] = 104.3
    table["label"] = np.random.default_rng(0).integers(2, size=300)
    table["label"] |= table.pulse.between(70, 74)  # which only trees can follow
    done = run(write_patients("data", [table]), guard, owners=[guard], rounds=0)
    model = open_model(done.out / "sites/s0/model")
    (forest,) = trees_in(model)
    leaves = forest.values[forest.children[:, 0] == np.arange(len(forest.children))]
    is_pure = leaves.max(axis=1) > 0.999
    assert is_pure.mean() < 0.4 if guard is GUARDED else is_pure.all()

    scale = model.schema_.moments["table"]
    furthest = (104.3 - scale.mean[0]) / scale.variance[0] ** 0.5
    for array in load_file(next(done.out.glob("sites/s0/model/*.safetensors"))).values():
        for telling in (104.3, furthest, 2 * furthest):
            assert not np.isclose(array, telling, rtol=1e-5).any()


def test_a_store_is_open_to_its_owner_only(capsys):
    data = federation("data", ward(0))
    Path("stores/a").mkdir(parents=True, mode=0o755)
    run(data, owners=deployed(data), rounds=0, sites=3)
    cli(capsys, "provision", "keys", "--host", "localhost", "--site", "a")
    private = [*Path("stores").iterdir(), *Path("keys").rglob("*.key")]
    assert len(private) == 6 and not any(path.stat().st_mode & 0o077 for path in private)


# ---- The layout under epsilon ----

CELLS = {
    "a word among numbers": ("lactate", "haemolysed"),
    "a decimal comma": ("lactate", "3,5"),
    "a unit": ("weight", "80 kg"),
    "a number among words": ("job", "7"),
    "a new word": ("job", "submariner"),
    "a sentence": ("job", "He has worked at sea for many years and now lives with his daughter"),
    "a value in an empty column": ("spare", "4.5"),
    "a word in an empty column": ("spare", "yes"),
    "a date in an empty column": ("spare", "2020-03-01"),
}


@pytest.mark.parametrize("column, cell", CELLS.values(), ids=CELLS)
def test_under_epsilon_no_cell_decides_on_the_layout(column, cell, narrow):
    """A file that cannot be read without a guess stops its site before that connects."""

    def layout(name, table, **settings):
        save(f"{name}/a/samples.csv", table)
        done = run(name, rounds=0, classes="septic,stable", **settings)
        return done.state.members["a"].profile.modalities

    clean = ward(0, job=np.resize(["farmer", "clerk", "clerk"], 60), spare="").astype(str)
    changed = clean.copy()
    changed.loc[3, column] = cell
    try:
        assert layout("changed", changed, epsilon=3) == layout("clean", clean, epsilon=3)
    except UserError as refusal:
        assert f"'{column}'" in str(refusal) and column != "spare"
