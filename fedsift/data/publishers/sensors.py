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
from fedsift.data.columns import Column, resample
from fedsift.data.samples import Labels, Samples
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
    """Read UCI-HAR, with a site per subject. Neighbouring windows overlap by half."""

    def load(pattern: str) -> Array:
        files = [root / part / pattern.format(part) for part in ("train", "test")]
        return np.concatenate([np.loadtxt(file) for file in files])

    def load_axes(sensor: str) -> Array:
        return np.stack([load(f"Inertial Signals/{sensor}_{axis}_{{}}.txt") for axis in "xyz"], -1)

    names = dict(np.loadtxt(root / "activity_labels.txt", str, ndmin=2).tolist())
    labels = np.array([names[str(int(number))] for number in load("y_{}.txt")])
    subjects = load("subject_{}.txt").astype(int)
    signals = {"acc": load_axes("total_acc"), "gyro": load_axes("body_gyro")}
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
    """Read Daily and Sports Activities, with a site per subject and a modality per body unit."""
    sites = {}
    for subject in sorted({path.name for path in root.glob("a*/p*")}):
        files = sorted(root.glob(f"a*/{subject}/s*.txt"))
        segments = np.array([np.loadtxt(file, delimiter=",") for file in files])
        units = np.split(segments, len(_DSA_UNITS), axis=2)
        labels = [file.parts[-3] for file in files]
        signals = dict(zip(_DSA_UNITS, units, strict=True))
        sites[subject] = _windows(f"{root}, {subject}", labels, signals, overlap=False)
    return sites


def ptb_xl(root: Path, reading: Reading) -> dict[str, Samples]:
    """Read PTB-XL at 100 Hz, by recording site, with the diagnostic superclasses as labels."""
    records = pd.read_csv(root / "ptbxl_database.csv")
    superclass = pd.read_csv(root / "scp_statements.csv", index_col=0)["diagnostic_class"].dropna()

    def labels_of(scp_codes: str) -> Labels:
        codes = ast.literal_eval(scp_codes)
        return tuple(sorted({superclass[code] for code in codes if code in superclass}))

    sites = {}
    for site, rows in records.groupby(records["site"].fillna(-1).astype(int)):
        leads = np.array([_wfdb(root / name) for name in rows["filename_lr"]])
        sites["site-unknown" if site == -1 else f"site-{site}"] = Samples(
            source=str(root),
            ids=list(rows["filename_lr"]),
            labels=[labels_of(codes) for codes in rows["scp_codes"]],
            groups=[str(patient) for patient in rows["patient_id"]],
            columns={
                "chest": Column.of_array(leads[..., 6:]),
                "limb": Column.of_array(leads[..., :6]),
            },
            multi_label=True,
        )
    return sites


def _wfdb(record: Path) -> Array:
    """Read a WFDB record as (time, leads), in millivolts."""
    require("wfdb", "PTB-XL")
    import wfdb

    try:
        return np.asarray(wfdb.rdsamp(str(record.absolute()))[0], "f4")
    except (OSError, ValueError, IndexError):
        raise UserError(f"{record} cannot be read as a WFDB record. Download it again.") from None


def actionsense(root: Path, reading: Reading) -> dict[str, Samples]:
    """Read ActionSense, with a site per subject, as windows of 10 s at 10 Hz."""
    require("h5py", "ActionSense")
    import h5py

    by_subject = defaultdict(list)
    for path in sorted(root.glob("*_streamLog_actionNet-wearables_S*.hdf5")):
        subject = path.stem.rpartition("_")[2]
        with h5py.File(path) as file:
            for activity, window in _actionsense_windows(file):
                by_subject[subject].append((activity, window))
    if not by_subject:
        raise UserError(
            f"{root}: none of its files has an activity of 10 s. Download more of them."
        )
    sites = {}
    for subject, pairs in by_subject.items():
        labels = [activity for activity, _ in pairs]
        signals = _stacked([window for _, window in pairs])
        sites[subject] = _windows(f"{root}, {subject}", labels, signals, overlap=False)
    return sites


def _actionsense_windows(file: Any) -> Iterator[tuple[str, dict[str, Array]]]:
    """Cut one file's activities into windows, each with the streams that recorded during it."""
    if "experiment-activities/activities" not in file:  # such as a calibration
        return
    streams = {name: file[key] for name, key in _ACTIONSENSE_STREAMS.items() if key in file}
    clocks = {name: stream["time_s"][:].ravel() for name, stream in streams.items()}
    for activity, start, stop in _activities(file["experiment-activities/activities"]):
        for begin in np.arange(start, stop - 10 + 1e-6, 10):
            window = {}
            for name, times in clocks.items():
                low, high = np.searchsorted(times, [begin, begin + 10])
                if high > low:
                    window[name] = _to_100_steps(name, streams[name]["data"][low:high])
            yield activity, window


def _stacked(windows: list[dict[str, Array]]) -> dict[str, Array]:
    """Stack each modality's windows, with NaN where a window lacks it."""
    examples = {name: signal for window in windows for name, signal in window.items()}
    signals = {}
    for name, example in examples.items():
        blank = np.full_like(example, np.nan)
        signals[name] = np.array([window.get(name, blank) for window in windows])
    return signals


def _activities(log: Any) -> Iterator[tuple[str, float, float]]:
    """The name, start and end of each activity that was rated good."""
    start = 0.0
    for row, time in zip(log["data"][:], log["time_s"][:].ravel(), strict=True):
        activity, event, rating = (cell.decode() for cell in row[:3])
        if event == "Start":
            start = time
        elif rating not in ("Bad", "Maybe"):
            yield activity, start, time


def _to_100_steps(name: str, data: Array) -> Array:
    """Resample a stream's window. Fast streams are averaged, and muscle activity is rectified."""
    if name == "body":
        data = data[:, :22]
    data = data.reshape(len(data), -1).astype("f4")
    if name.startswith("emg"):
        data = np.abs(data)
    if len(data) < 100:
        return resample(data, 100)
    return np.array([step.mean(axis=0) for step in np.array_split(data, 100)])


def _windows(source: str, labels: list[str], signals: dict[str, Array], overlap: bool) -> Samples:
    """Make samples of windows in order of time. With `overlap`, each overlaps the next."""
    return Samples(
        source=source,
        ids=[str(row) for row in range(len(labels))],
        labels=[(label,) for label in labels],
        columns={name: Column.of_array(signals[name]) for name in sorted(signals)},
        spans=np.arange(len(labels))[:, None] + [0, 2 if overlap else 1],
    )
