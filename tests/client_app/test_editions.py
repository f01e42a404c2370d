"""No patient can be read back from the difference of two visits or runs."""

from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from client_app import editions
from fedsift.common import files, logs
from fedsift.config.settings import Settings
from fedsift.data.columns import Column
from fedsift.data.federation import reading_of
from fedsift.data.samples import Samples
from fedsift.errors import RunError
from tests.support.runs import deployed, run
from tests.support.sheets import save, ward, wards
from tests.support.visits import Fleet

ROWS = ward(0, 200).assign(split="train")
READING = reading_of(Settings())


@pytest.fixture
def fleet():
    fleet = Fleet(wards(a=ROWS[:60], b=ward(1)))
    fleet.visit(*"abab")
    return fleet


def counts_after(fleet, table):
    """The class sizes that the coordinator holds of the site."""
    save("wards/a/samples.csv", table)
    fleet.visit("a")
    deposits = fleet.federation.archive.member("a").deposits.values()
    signatures = [each.contribution.signature for each in deposits if each.contribution]
    return list(signatures[-1].counts) if signatures and signatures[-1] else []


@pytest.mark.parametrize("smallest", [3, 1])
def test_a_patient_is_not_the_difference_of_two_visits(smallest):
    fleet = Fleet(wards(a=ROWS[:60]), min_class_size=smallest)

    def sums(rows):
        save("wards/a/samples.csv", ROWS[:rows])
        fleet.visit("a", min_class_size=smallest)
        in_use = fleet.federation.frames_in_use(["table"])["table"]
        signature = fleet.federation.archive.member("a").deposits[in_use.id].contribution.signature
        return np.array(signature.counts) @ signature.vectors, in_use.moments

    (before, scale), (after, _) = sums(60), sums(61)
    if smallest == 1:
        found = scale.mean + np.sinh(after - before) * scale.variance**0.5
        assert found == pytest.approx([ROWS.lactate[60], ROWS.weight[60]], rel=0.01)
    else:
        assert (before == after).all()


def test_new_patients_wait_until_they_are_ten_and_are_in_the_sites_own_model_meanwhile(fleet):
    asked = ROWS[100:].drop(columns="label")
    before = fleet.model("a").predict(asked).probabilities
    assert counts_after(fleet, ROWS[:69]) == [30, 30]
    assert abs(fleet.model("a").predict(asked).probabilities - before).max() > 1e-3
    assert "holds back 9 samples" in str(files.read_json(fleet.store("a") / "results.json"))
    assert counts_after(fleet, ROWS[:70]) == [35, 35]


def test_a_class_waits_for_five_of_its_own(fleet):
    stable, septic = ROWS[60:][ROWS.label[60:] == "stable"], ROWS[61:62]
    assert counts_after(fleet, pd.concat([ROWS[:60], stable[:20], septic])) == [30, 50]


def test_a_patient_who_is_removed_leaves_the_sums_at_once(fleet):
    """The site withdraws them, until enough has changed."""
    assert counts_after(fleet, ROWS[1:60]) == []
    assert counts_after(fleet, ROWS[1:70]) == [35, 34]


def run_on(table):
    """The site's count and means, as the coordinator of a new run gets them."""
    save("wards/a/samples.csv", table)
    done = run("wards", owners=deployed("wards"), rounds=0, sites=1, wait=0.01)
    profile = done.state.members["a"].profile
    return profile.n_train, profile.moments["table"].mean.tolist()


def test_a_patient_is_not_the_difference_of_two_runs():
    assert run_on(ROWS[:60]) == run_on(ROWS[:61])
    assert run_on(ROWS[:70])[0] == 70


def test_a_run_after_a_small_correction_waits_for_the_owner(capsys):
    logs.to_stderr()
    run_on(ROWS[:60])
    with pytest.raises(RunError):
        run_on(ROWS[1:60])
    assert "delete stores/a/released-fixed-split" in capsys.readouterr().err
    Path("stores/a/released-fixed-split").unlink()
    assert run_on(ROWS[1:60])[0] == 59


def test_a_file_that_was_refused_is_not_remembered():
    with pytest.raises(RunError):
        run_on(ROWS[:60].astype(str).replace(str(ROWS.weight[3]), "heavy"))
    assert run_on(ROWS[:60])[0] == 60


@settings(max_examples=30)
@given(
    st.integers(0, 10**6), st.lists(st.tuples(st.integers(0, 14), st.integers(0, 2)), max_size=4)
)
def test_no_two_editions_of_a_class_differ_by_a_few_patients(seed, changes):
    rng = np.random.default_rng(seed)
    values, labels = rng.normal(size=(200, 2)), rng.choice(["a", "b"], 200, p=[0.7, 0.3])
    kept, told, taken = list(range(40)), [], 40
    released = None
    for added, removed in [(0, 0), *changes[: editions.REMEMBERED - 1]]:
        kept = [*rng.permutation(kept)[removed:], *range(taken, taken := taken + added)]
        samples = Samples(
            source="site",
            ids=[*map(str, kept)],
            labels=[(str(labels[row]),) for row in kept],
            columns={"lab": Column.of_array(values[kept])},
            test=np.zeros(len(kept), bool),
        )
        edition = editions.edition_of(samples, READING, released)
        released = edition.released
        told.append({int(name) for name in edition.told.ids})
    for first, second in combinations(told, 2):
        assert not 0 < len(first ^ second) < editions.BATCH
        for label in "ab":
            assert not 0 < sum(labels[row] == label for row in first ^ second) < 5


@pytest.mark.usefixtures("narrow")
def test_a_studys_epsilon_bounds_a_standing_federations_whole_life():
    rows = ward(0, 5 * 2**7).assign(split="train")
    fleet = Fleet(wards(a=rows[:5]), epsilon=1, classes="septic,stable")
    spent = []
    for doubling in range(8):
        save("wards/a/samples.csv", rows[: 5 * 2**doubling])
        assert fleet.visit("a")[-1].outcome in ("served", "early")
        spent.append(fleet.summary["privacy"]["epsilon"])
    assert spent[0] < spent[1] < spent[2] and max(spent) <= 1
