"""A table reads the same in every format, and a sheet's oddities change no value."""

from pathlib import Path

import edfio
import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest

from fedsift.errors import UserError
from tests.support.sheets import faults, read, review, save, ward, wards

TABLE = ward(0, ward=np.resize(["chirurgie", "médecine", "urgences"], 60), stays=np.arange(60) % 7)
WRITERS = {
    "samples.parquet": lambda path: TABLE.to_parquet(path),
    "samples.dta": lambda path: TABLE.to_stata(path, write_index=False, version=118),
    "samples.sav": lambda path: pyreadstat.write_sav(TABLE, str(path)),
    "samples.xpt": lambda path: pyreadstat.write_xport(TABLE, str(path), file_format_version=5),
    "samples.txt": lambda path: TABLE.to_csv(path, index=False, sep="\t"),
    "western.csv": lambda path: TABLE.to_csv(
        path, index=False, sep=";", decimal=",", encoding="cp1252"
    ),
    "unicode.txt": lambda path: TABLE.to_csv(path, index=False, sep="\t", encoding="utf-16"),
    "export.xlsx": lambda path: TABLE.to_excel(path, index=False),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_table_is_the_same_in_any_format(name):
    Path("site").mkdir()
    WRITERS[name](Path("site", name))
    samples, clean = read("site"), read(save("clean/samples.csv", TABLE).parent)
    assert not faults(samples) and samples.labels == clean.labels
    assert samples.columns["table"].channels == clean.columns["table"].channels
    assert samples.columns["table"].values.tolist() == clean.columns["table"].values.tolist()


@pytest.mark.parametrize("suffix", [".parquet", ".dta", ".sav", ".sas7bdat", ".xpt", ".edf"])
def test_a_file_that_is_not_what_its_suffix_says_is_named(suffix):
    with pytest.raises(UserError, match=f"samples{suffix} cannot be read"):
        read(save(f"site/samples{suffix}", "label,x\na,1\n").parent)


def test_an_unknown_format_is_named():
    with pytest.raises(UserError, match=r"such as cohort\.rds"):
        read(save("site/cohort.rds", "RDX3").parent)


def test_edf_is_a_recording_whose_annotations_are_its_labels():
    ramp = np.arange(1280) / 16
    signals = [
        edfio.EdfSignal(ramp, 64, label="EEG Fpz-Cz", physical_dimension="uV"),
        edfio.EdfSignal(ramp[::2], 32, label="EEG Pz-Oz", physical_dimension="uV"),
    ]
    stages = [edfio.EdfAnnotation(0, 8, "awake"), edfio.EdfAnnotation(12, 8, "asleep")]
    Path("site").mkdir()
    edfio.Edf(signals, annotations=stages).write("site/night.edf")
    samples = read("site", window=256, stride=256)
    assert samples.labels == [("awake",)] * 2 + [()] + [("asleep",)] * 2
    assert samples.columns["eeg"].rate == 64
    assert samples.columns["eeg"].values[1] == pytest.approx(np.c_[ramp, ramp][256:512], abs=0.01)


def test_a_merged_cell_holds_its_value_in_each_row_and_an_empty_formula_is_named():
    book = openpyxl.Workbook()
    book.active.append(["group", "label", "pulse", "twice"])
    for row in range(2, 8):
        book.active.append([f"p{row // 5}", "ab"[row % 2], 60 + row, f"=2*C{row}"])
    book.active.merge_cells("A2:A4")
    book.active.merge_cells("A5:A7")
    Path("site").mkdir()
    book.save("site/samples.xlsx")
    samples = read("site")
    assert samples.groups == ["p0"] * 3 + ["p1"] * 3
    assert any("'twice' is empty. If it has formulas" in str(each) for each in samples.problems)


def test_a_group_that_is_only_in_a_patients_first_row_stops_a_run():
    groups = [f"p{row}" if row % 3 == 0 else "" for row in range(60)]
    assert "If an empty cell means the one above" in review(wards(a=ward(0, group=groups)))[0]


def test_codes_that_differ_by_a_leading_zero_are_categories():
    samples = read(save("site/samples.csv", ward(0, code=["0250", "250", "7731"] * 20)).parent)
    assert {"code == 0250", "code == 250"} < set(samples.columns["table"].channels)


def test_a_very_long_header_is_shortened_and_stays_apart_from_its_like():
    question = "In the past month, " * 12
    table = ward(0).rename(columns={"lactate": f"{question}a?", "weight": f"{question}b?"})
    samples = read(save("site/samples.csv", table).parent)
    assert not faults(samples) and len(samples.columns["table"].channels) == 2


def test_a_repeated_header_is_numbered_or_ignored():
    site = save("site/samples.csv", "label,Done?,x,Done?\na,1,5,2\nb,3,6,4\n").parent
    assert read(site).columns["table"].values.tolist() == [[1, 2, 5], [3, 4, 6]]
    assert read(site, ignore="Done?").columns["table"].channels == ["x"]


def test_a_table_without_a_header_is_told_so():
    site = save("site/samples.csv", ward(0)[["lactate", "weight"]], header=False).parent
    with pytest.raises(UserError, match="first row looks like data"):
        read(site)


@pytest.mark.parametrize("shape", [(6, 16, 16), (6, 16, 16, 3), (6, 3, 16, 16)])
def test_pictures_in_an_array_are_images(shape):
    pixels = np.random.default_rng(0).integers(0, 256, shape, "u1")
    np.savez("site.npz", x=pixels, label=np.arange(6) % 2)
    samples = read("site.npz")
    assert samples.columns["x"].kind == "image" and not faults(samples)


def test_a_legal_array_that_does_not_fit_is_not_called_faulty(monkeypatch):
    np.savez("site.npz", x=np.ones((4, 2)))

    def no_room(*_):
        raise MemoryError

    monkeypatch.setattr(np, "load", no_room)
    with pytest.raises(UserError, match=r"free memory\.$"):
        read("site.npz")


def test_a_parquet_files_index_of_times_is_its_clock():
    times = pd.date_range("2030-01-01", periods=300, freq="20ms")
    values = np.sin(np.arange(300))
    pd.DataFrame({"acc_x": values, "label": "walk"}, times).to_parquet("day.parquet")
    assert read("day.parquet").columns["acc"].rate == 50


def test_dates_that_a_spreadsheet_wrote_as_days_are_no_input():
    days = np.random.default_rng(0).integers(47_000, 47_300, 60)
    samples = read(save("site/samples.csv", ward(0, visit_date=days)).parent)
    assert samples.columns["table"].channels == ["lactate", "weight"]


def test_a_rare_spelling_of_a_label_is_a_slip_and_a_common_one_a_fault():
    table = ward(0)
    table.loc[0, "label"] = "STABLE."
    slip = read(save("site/samples.csv", table).parent)
    assert slip.classes == ["septic", "stable"] and not faults(slip)
    table.loc[:20:2, "label"] = "Stable"
    assert "row 2: the labels 'Stable' and" in faults(read(save("site/samples.csv", table)))[0]


def test_the_row_names_that_r_writes_shift_no_column():
    site = save("site/samples.txt", "x\tlabel\n1\t5\ta\n2\t6\tb\n3\t9\ta\n").parent
    assert read(site).columns["table"].values.tolist() == [[5], [6], [9]]


def test_a_scale_with_a_label_at_its_end_is_numbers_but_for_a_refusal():
    table = pd.DataFrame({"label": list("ab") * 6, "pain": np.arange(12)})
    labels = {"pain": {0: "no pain", 11: "refused"}}
    table.to_stata("samples.dta", write_index=False, value_labels=labels)
    assert "'refused' in column 'pain'" in faults(read("samples.dta"))[0]
    pain = read("samples.dta", missing="refused").columns["table"].values[:, 0]
    assert pain[:11].tolist() == list(range(11)) and np.isnan(pain[11])
