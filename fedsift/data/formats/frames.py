"""Formats that a library reads into a data frame: Parquet, Stata, SPSS, SAS and EDF."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from fedsift import limits
from fedsift.common.optional import require
from fedsift.errors import UserError

_NO_ANSWER = "(?i)know|refus|missing|declin|answer|applicable|n/a"


def read_frame(path: Path) -> pd.DataFrame:
    try:
        with warnings.catch_warnings(action="ignore"):
            return READERS[path.suffix.lower()](path)
    except (UserError, MemoryError, PermissionError):
        raise
    except Exception:  # each library has errors of its own
        raise UserError(f"{path} cannot be read as {path.suffix}. Export it as CSV.") from None


def _check_size(path: Path, cells: int) -> None:
    if 8 * cells > limits.ARRAY_BYTES:
        raise UserError(f"{path} unpacks to more than the limit of 4 GiB. Split it.")


def _read_parquet(path: Path) -> pd.DataFrame:
    require("pyarrow", "Parquet")
    from pyarrow import parquet

    metadata = parquet.read_metadata(path)
    _check_size(path, metadata.num_rows * metadata.num_columns)
    frame = pd.read_parquet(path)
    is_timed = isinstance(frame.index, pd.DatetimeIndex | pd.TimedeltaIndex)
    return frame.reset_index(drop=not (is_timed or any(frame.index.names)))


def _read_spss(path: Path) -> pd.DataFrame:
    require("pyreadstat", "SPSS")
    return _with_value_labels(partial(pd.read_spss, path))


def _with_value_labels(read: Callable[..., pd.DataFrame]) -> pd.DataFrame:
    """Values by their labels; but of a scale with a label only at an end, as numbers."""
    frame, stored = read(), read(convert_categoricals=False)
    for name in frame.select_dtypes("category"):
        is_number = pd.to_numeric(frame[name].astype(object), errors="coerce").notna()
        if is_number.any():
            numbers = stored[name][is_number]
            margin = max(1, np.ptp(numbers) / 10)
            is_on_scale = stored[name].between(numbers.min() - margin, numbers.max() + margin)
            is_answer = ~frame[name].astype(str).str.contains(_NO_ANSWER)
            frame[name] = frame[name].astype(object).mask(is_on_scale & is_answer, stored[name])
    return frame


def _read_xport(path: Path) -> pd.DataFrame:
    """The format states no encoding. pandas' own reader takes a zero for 5e-79."""
    require("pyreadstat", "SAS transport")
    import pyreadstat

    return pyreadstat.read_xport(str(path))[0]


def _read_edf(path: Path) -> pd.DataFrame:
    """A row for each step of the fastest signal. Annotations that last a while are the labels."""
    import edfio

    recording = edfio.read_edf(path)
    rate = max(signal.sampling_frequency for signal in recording.signals)
    steps = round(recording.duration * rate)
    _check_size(path, steps * len(recording.signals))
    time = np.arange(steps) / rate
    columns = [pd.Series(time, name="time (s)")]
    for signal in recording.signals:
        values = np.interp(
            time, np.arange(len(signal.data)) / signal.sampling_frequency, signal.data
        )
        unit = f" ({signal.physical_dimension})" if signal.physical_dimension else ""
        lead = signal.label.replace("-", "/")  # so that 'EEG Fpz-Cz' is one channel of 'eeg'
        columns.append(pd.Series(values, name=lead + unit, dtype="f4"))
    labels = np.full(steps, "", object)
    for onset, duration, text in recording.annotations:
        labels[slice(*np.searchsorted(time, [onset, onset + (duration or 0)]))] = text
    if labels.any():
        columns.append(pd.Series(labels, name="label"))
    return pd.concat(columns, axis=1)


READERS: dict[str, Callable[[Path], pd.DataFrame]] = {
    ".parquet": _read_parquet,
    ".dta": lambda path: _with_value_labels(partial(pd.read_stata, path)),
    ".sav": _read_spss,
    ".sas7bdat": partial(pd.read_sas, encoding="infer"),
    ".xpt": _read_xport,
    ".edf": _read_edf,
}
