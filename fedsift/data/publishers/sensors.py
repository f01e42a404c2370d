"""UCI-HAR, Daily and Sports Activities, PTB-XL and ActionSense."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsift.common.optional import require
from fedsift.common.records import Array
from fedsift.data.samples import Column, Samples, resample
from fedsift.errors import UserError
from fedsift.values import Reading

_DSA_UNITS = ("torso", "right_arm", "left_arm", "right_leg", "left_leg")
_ACTIONSENSE_STREAMS = {
    "eye": "eye-tracking-gaze/position",
    "emg_left": "myo-left/emg",
    "emg_right": "myo-right/emg",
    "tactile_left": "tactile-glove-left/tactile_data",
    "tactile_right": "tactile-glove-right/tactile_data",
    "body": "xsens-joints/rotation_xzy_deg",
}


def uci_har(root: Path, reading: Reading) -> dict[str, Samples]:
    """A site per subject. Neighbouring windows overlap by half."""

    def load(pattern: str) -> Array:
        return np.concatenate([np.loadtxt(root / s / pattern.format(s)) for s in ("train", "test")])

    names = dict(np.loadtxt(root / "activity_labels.txt", str, ndmin=2).tolist())
    labels = np.array([names[str(int(number))] for number in load("y_{}.txt")])
    subjects = load("subject_{}.txt").astype(int)
    signals = {
        name: np.stack([load(f"Inertial Signals/{file}_{axis}_{{}}.txt") for axis in "xyz"], -1)
        for name, file in (("acc", "total_acc"), ("gyro", "body_gyro"))
    }
    return {
        f"subject-{subject:02}": _windows(
            f"{root}, subject {subject}",
            labels[subjects == subject].tolist(),
            {name: signal[subjects == subject] for name, signal in signals.items()},
            overlap=True,
        )
        for subject in np.unique(subjects)
    }


def dsa(root: Path, reading: Reading) -> dict[str, Samples]:
    """A site per subject, a modality per body unit."""
    sites = {}
    for subject in sorted({path.name for path in root.glob("a*/p*")}):
        files = sorted(root.glob(f"a*/{subject}/s*.txt"))
        units = np.split(np.array([np.loadtxt(file, delimiter=",") for file in files]), 5, axis=2)
        labels = [file.parts[-3] for file in files]
        signals = dict(zip(_DSA_UNITS, units, strict=True))
        sites[subject] = _windows(f"{root}, {subject}", labels, signals, overlap=False)
    return sites


def ptb_xl(root: Path, reading: Reading) -> dict[str, Samples]:
    """A site per recording site, the five diagnostic superclasses as labels, at 100 Hz."""
    records = pd.read_csv(root / "ptbxl_database.csv")
    superclass = pd.read_csv(root / "scp_statements.csv", index_col=0)["diagnostic_class"].dropna()
    sites = {}
    for site, rows in records.groupby(records["site"].fillna(-1).astype(int)):
        leads = np.array([_wfdb(root / name) for name in rows["filename_lr"]])
        codes = map(ast.literal_eval, rows["scp_codes"])
        sites["site-unknown" if site == -1 else f"site-{site}"] = Samples(
            source=str(root),
            ids=list(rows["filename_lr"]),
            labels=[tuple(sorted({superclass[c] for c in cs if c in superclass})) for cs in codes],
            groups=[str(patient) for patient in rows["patient_id"]],
            columns={
                "chest": Column.of_array(leads[..., 6:]),
                "limb": Column.of_array(leads[..., :6]),
            },
            multi_label=True,
        )
    return sites


def _wfdb(record: Path) -> Array:
    """(time, leads), in millivolts."""
    require("wfdb", "PTB-XL")
    import wfdb

    try:
        return np.asarray(wfdb.rdsamp(str(record.absolute()))[0], "f4")
    except (OSError, ValueError, IndexError):
        raise UserError(f"{record} cannot be read as a WFDB record. Download it again.") from None


def actionsense(root: Path, reading: Reading) -> dict[str, Samples]:
    """A site per subject: 10 s windows at 10 Hz from each activity that was rated good."""
    require("h5py", "ActionSense")
    import h5py

    found = defaultdict(list)
    for path in sorted(root.glob("*_streamLog_actionNet-wearables_S*.hdf5")):
        with h5py.File(path) as file:
            if "experiment-activities/activities" not in file:  # such as a calibration
                continue
            streams = {m: file[key] for m, key in _ACTIONSENSE_STREAMS.items() if key in file}
            clocks = {name: stream["time_s"][:].ravel() for name, stream in streams.items()}
            for activity, start, stop in _activities(file["experiment-activities/activities"]):
                for begin in np.arange(start, stop - 10 + 1e-6, 10):
                    spans = {m: np.searchsorted(t, [begin, begin + 10]) for m, t in clocks.items()}
                    window = {
                        name: _actionsense_window(name, streams[name]["data"][low:high])
                        for name, (low, high) in spans.items()
                        if high > low
                    }
                    found[path.stem.rpartition("_")[2]].append((activity, window))
    if not found:
        raise UserError(
            f"{root}: none of its files has an activity of 10 s. Download more of them."
        )
    sites = {}
    for subject, windows in found.items():
        blanks = {m: np.full_like(cut, np.nan) for _, w in windows for m, cut in w.items()}
        signals = {
            m: np.array([w.get(m, blank) for _, w in windows]) for m, blank in blanks.items()
        }
        labels = [activity for activity, _ in windows]
        sites[subject] = _windows(f"{root}, {subject}", labels, signals, overlap=False)
    return sites


def _activities(log: Any) -> Iterator[tuple[str, float, float]]:
    start = 0.0
    for row, time in zip(log["data"][:], log["time_s"][:].ravel(), strict=True):
        activity, event, rating = (cell.decode() for cell in row[:3])
        if event == "Start":
            start = time
        elif rating not in ("Bad", "Maybe"):
            yield activity, start, time


def _actionsense_window(name: str, data: Array) -> Array:
    """Muscle activity is rectified, and faster streams are averaged down, not aliased."""
    data = (data[:, :22] if name == "body" else data).reshape(len(data), -1).astype("f4")
    data = np.abs(data) if name.startswith("emg") else data
    if len(data) < 100:
        return resample(data, 100)
    return np.array([step.mean(axis=0) for step in np.array_split(data, 100)])


def _windows(source: str, labels: list[str], signals: dict[str, Array], overlap: bool) -> Samples:
    """Windows in order of time, each of which may overlap the next."""
    return Samples(
        source=source,
        ids=[str(row) for row in range(len(labels))],
        labels=[(label,) for label in labels],
        columns={name: Column.of_array(signals[name]) for name in sorted(signals)},
        spans=np.arange(len(labels))[:, None] + [0, 1 + overlap],
    )
