"""Reading a number or a time to an event, and stopping those that are run as classes."""

import numpy as np
import pandas as pd
import pytest

from fedsift.errors import UserError
from fedsift.schema import events
from tests.support import trial
from tests.support.sheets import faults, read, review, save, wards

SURVIVAL = {"task": "survival", "duration_column": "days"}
TABLE = trial.site(0, 200)


def with_label(label, **more):
    return TABLE[trial.INPUTS].assign(label=label, **more)


def test_a_number_is_read_as_any_column_is_in_a_table_arrays_and_a_recording():
    save("t.csv", "label;x\n1,5;1\n;2\nNA;3\n-2;4\n")
    assert read("t.csv", task="regression").outcomes == pytest.approx(
        [1.5, np.nan, np.nan, -2], nan_ok=True
    )
    np.savez("a.npz", x=np.eye(3), label=[1e-7, np.nan, 3])
    samples = read("a.npz", task="regression")
    assert (samples.labelled.tolist(), samples.outcomes[0]) == ([True, False, True], 1e-7)
    save(
        "r.csv",
        {"time": np.arange(32) / 50, "acc_x": np.sin(np.arange(32)), "label": np.arange(32)},
    )
    samples = read("r.csv", task="regression", sample="window", window=16, stride=16)
    assert samples.outcomes.tolist() == [7.5, 23.5]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"days": -3}, "row 7: its time in 'days' is negative"),
        ({"days": np.nan}, "row 7: it has a label, and no time in 'days'"),
        ({"days": 999999}, "row 7: 999999 in 'days' lies far from all other values"),
    ],
)
def test_a_faulty_time_is_named(change, cause):
    table = with_label(TABLE.event, days=TABLE.days)
    table.loc[5, [*change]] = [*change.values()]
    assert cause in "".join(faults(read(save("t.csv", table), **SURVIVAL)))


def test_events_are_told_by_their_words_or_by_a_setting():
    def seen(labels, **settings):
        table = with_label(np.where(TABLE.event, *labels), days=TABLE.days)
        return read(save("t.csv", table), **SURVIVAL, **settings).truth[:, 1].tolist()

    assert (
        seen(["Dead", "Alive"])
        == seen([True, False])
        == seen([2, 1], event="2")
        == TABLE.event.tolist()
    )
    with pytest.raises(UserError, match="its labels are 1, 2"):
        seen([2, 1])
    pairs = [
        ["0", "1"],
        ["1", "2"],
        ["died", "survived"],
        ["benign", "malignant"],
        ["septic", "stable"],
    ]
    assert [events.position_of_event(pair, "") for pair in pairs] == [1, 1, 0, 1, 0]


def test_a_site_without_events_or_a_column_of_times_is_named():
    save("t.csv", with_label(0, days=TABLE.days))
    assert "it has no events" in review("t.csv", **SURVIVAL)[1]
    assert "has no column 'weeks'" in review("t.csv", task="survival", duration_column="weeks")[0]


@pytest.mark.parametrize(
    "label", [TABLE.stay, np.random.default_rng(0).negative_binomial(2, 0.3, 200)]
)
def test_a_number_that_is_run_as_classes_is_stopped(label):
    save("t.csv", with_label(label))
    assert "Set task=regression" in review("t.csv")[0]
    assert review("t.csv", task="regression")[0] == review("t.csv", accept="labels")[0] == ""


def test_numbered_classes_of_uneven_size_are_not():
    rng = np.random.default_rng(0)
    for _ in range(10):
        save("t.csv", with_label(rng.choice(15, 200, p=rng.dirichlet(np.full(15, 2)))))
        assert review("t.csv")[0] == ""


@pytest.mark.parametrize(
    ("label", "time"), [("label", "time"), ("label", "OS_months"), ("status", "days_seen")]
)
def test_survival_that_is_run_as_classes_is_stopped(label, time):
    save("t.csv", pd.DataFrame({"age_years": TABLE.age, label: TABLE.event, time: TABLE.days}))
    stop = review("t.csv", label_column=label, sample="row")[0]
    assert f"set task=survival and duration-column={time.lower()}" in stop
    assert "age_years" not in stop
    assert review("t.csv", label_column=label, sample="row", accept=time)[0] == ""


def test_the_number_among_the_inputs_is_stopped():
    save("t.csv", with_label(TABLE.stay, hours=24 * TABLE.stay))
    assert "column 'hours' is the label" in review("t.csv", task="regression")[0]


def test_an_outcome_in_other_units_at_one_site_or_the_same_in_all_is_stopped():
    table = with_label(TABLE.event, days=TABLE.days)
    data = wards(a=table[:70], b=table[70:140], c=table[140:].assign(days=table.days / 30))
    assert "At 'c' the label, or the time followed, is about" in review(data, **SURVIVAL)[0]
    assert "the same in every row" in review(save("t.csv", with_label(7)), task="regression")[0]


def test_a_column_named_censored_must_be_explained():
    save("t.csv", TABLE[["age", "days"]].assign(censored=1 - TABLE.event))
    assert "Set event=1 or event=0" in review("t.csv", label_column="censored", **SURVIVAL)[0]
    samples = read("t.csv", label_column="censored", event="0", **SURVIVAL)
    assert samples.truth[:, 1].tolist() == TABLE.event.tolist()
