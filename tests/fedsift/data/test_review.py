"""What `check` doubts in data that reads well, and what it lets be."""

import io
import zipfile

import numpy as np
import pytest

from fedsift import limits
from fedsift.errors import UserError
from tests.support.runs import cli, run
from tests.support.sheets import read, review, ward, wards

ROWS = np.arange(60)
RNG = np.random.default_rng(0)


@pytest.mark.parametrize("seed", range(10))
def test_sound_tables_raise_no_doubt(seed):
    rng = np.random.default_rng(seed)

    def more():
        return {"age": rng.integers(18, 95, 60), "visits": rng.poisson(2, 60)}

    assert review(wards(**{s: ward(seed + i, **more()) for i, s in enumerate("abc")})) == ("", "")


def test_check_says_no_problems_only_without_doubts(capsys):
    assert cli(capsys, "check", wards(a=ward(0), b=ward(1)))[1].endswith("No problems.\n")
    status, out, _ = cli(capsys, "check", wards(a=ward(0, bed=ROWS + 100), b=ward(1)))
    assert status == 0 and "No problems" not in out and out.endswith("A run can start.\n")


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("encounter_id", RNG.integers(10**5, 10**6, 60)),
        ("line", 700 + ROWS),
        ("Surname", [f"Person{chr(97 + i % 26)}" for i in ROWS]),
        ("contact", [f"p{i}@example.org" for i in ROWS]),
        ("born", [f"{1 + i % 28}/03/19{30 + i}" for i in ROWS]),
        ("specimen", [f"AB-{4000 + 7 * i}" for i in ROWS]),
    ],
)
def test_an_identifier_is_named_with_the_setting_that_leaves_it_out(name, cells):
    data, name = wards(a=ward(0, **{name: cells})), name.lower()
    assert f"ignore={name}" in review(data)[1]
    assert name not in read("wards/a").columns["table"].channels
    assert review(data, ignore=name) == ("", "")


@pytest.mark.parametrize(
    "cells",
    [
        np.where(ROWS % 2, "antibiotics", "rest"),
        np.where(ROWS % 2, RNG.normal(size=60), np.nan),
        ROWS % 2 * 50 + RNG.normal(size=60),
    ],
)
def test_a_column_that_gives_the_label_away_stops_a_run_until_it_is_settled(cells):
    data = wards(a=ward(0, later=cells))
    assert "column 'later' gives the label away" in review(data)[0]
    assert review(data, ignore="later") == review(data, accept="later") == ("", "")


def test_a_code_for_missing_is_named_with_its_setting():
    data = wards(a=ward(0, sodium=np.where(ROWS % 7 < 1, 0, RNG.normal(140, 15, 60).round())))
    assert "set missing=sodium:0" in review(data)[1]
    assert review(data, missing="sodium:0") == ("", "")


def test_a_site_on_another_scale_is_named():
    pounds = ward(2).assign(weight=lambda table: 2.2 * table.weight)
    doubts = review(wards(a=ward(0), b=ward(1), c=pounds))[1]
    assert doubts.startswith("Column 'weight' runs from") and "at 'c'" in doubts


@pytest.mark.parametrize(
    ("labels", "fatal", "message"),
    [
        (["septic"], False, "All labels are 'septic'"),
        (["428", "428.0", "428.00", "584"], True, "'428' and '428.0' and '428.00'"),
        (["1", "1.0", "2"], False, "'1' and '1.0' would be one class"),
        (["sinusitis", "sinusits", "asthma"], False, "nearly match"),
        (["non-smoker", "non_smoker", "smoker"], False, "nearly match"),
        (RNG.normal(37, 1, 60).round(2), True, "look like measurements"),
        (["ill", "well", "N/A"], False, "missing=label:N/A"),
    ],
)
def test_doubtful_labels_are_named(labels, fatal, message):
    assert message in review(wards(a=ward(0, label=np.resize(labels, 60))))[not fatal]


@pytest.mark.parametrize("labels", [["grade a", "grade b"], range(12), ["428.1", "428.2", "584.9"]])
def test_sound_labels_are_let_be(labels):
    assert review(wards(a=ward(0, label=np.resize(labels, 60)))) == ("", "")


def test_an_array_that_looks_transposed_is_named():
    np.savez("site.npz", eeg=RNG.normal(size=(10, 4, 256)), label=np.arange(10) % 2)
    assert "4 time steps of 256 channels, so it looks transposed" in review("site.npz")[1]
    np.savez("site.npz", eeg=RNG.normal(size=(10, 256, 4)), label=np.arange(10) % 2)
    assert review("site.npz") == ("", "")


@pytest.mark.parametrize(
    ("shape", "message"),
    [((10_000_001, 1), "10,000,001 samples"), ((9, 20_001), "channels"), ((10**7, 200), "4 GiB")],
)
def test_an_npz_is_refused_by_what_it_declares(shape, message):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "|i1", "fortran_order": False, "shape": shape}
    )
    with zipfile.ZipFile("site.npz", "w") as archive:
        archive.writestr("table.npy", header.getvalue())  # so to unpack it would be another error
    with pytest.raises(UserError, match=message):
        read("site.npz")


def test_a_message_past_its_limit_says_so(signals, monkeypatch, caplog):
    monkeypatch.setattr(limits, "MESSAGE_BYTES", 20_000)
    with pytest.raises(UserError, match="limit of 1 GiB for one message"):
        run(signals, strategy="fedavg")


def test_other_codes_for_the_same_answers_are_named():
    data = wards(
        a=ward(0, smoker=np.resize(["yes", "no", "no"], 60)), b=ward(1, smoker=1 + ROWS // 30)
    )
    assert "'smoker' is 0 or 1 at 'a', and 1 or 2 at 'b'" in review(data)[1]


def test_an_identifier_that_repeats_is_offered_as_the_group():
    data = wards(a=ward(0, patient_id=[f"P{row // 3}" for row in ROWS]))
    assert "Set group-column=patient_id" in review(data)[1]
