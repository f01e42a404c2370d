"""Signals that are a file each, and bringing signals to one rate."""

from collections.abc import Callable, Sequence
from math import gcd
from pathlib import Path

import numpy as np

from fedsift import limits
from fedsift.common.records import Array
from fedsift.data.formats.sheet import Sheet
from fedsift.data.reading.clocks import find_clocks
from fedsift.data.samples import Column, fill_gaps
from fedsift.errors import UserError
from fedsift.values import Reading, same_rate

MOST_RESAMPLING = 100
"""Past this factor a clock is more likely misread than a device that different."""


def usual_rate(rates: Sequence[float] | Array, rows: Sequence[int] | Array) -> float:
    """The median over all rows that have a rate, to three figures."""
    order = np.argsort(rates)
    weights = np.cumsum((np.asarray(rows) * (np.asarray(rates) > 0))[order])
    if not len(order) or not weights[-1]:
        return 0.0
    return float(f"{rates[order[np.searchsorted(weights, weights[-1] / 2)]]:.3g}")


def rows_per_step(found: float, wanted: float) -> float:
    """1 if either rate is unknown, or they are the same but for a clock's usual error."""
    if not (found and wanted) or same_rate(found, wanted):
        return 1.0
    if not 1 / MOST_RESAMPLING <= found / wanted <= MOST_RESAMPLING:
        raise UserError(
            f"its clock gives {found:.3g} Hz, too far from {wanted:.3g} Hz to be resampled. Check"
            " the clock's unit, and write it in the header, as in 'time (ms)'."
        )
    return found / wanted


def resampled(signals: Array, length: int) -> Array:
    """(..., length, channels) over the same time, without what the new rate cannot hold."""
    if signals.shape[-2] == length:
        return signals
    from scipy.signal import resample_poly

    common, mean = gcd(length, signals.shape[-2]), signals.mean(axis=-2, keepdims=True)
    up, down = length // common, signals.shape[-2] // common
    return np.asarray(mean + resample_poly(signals - mean, up, down, -2, padtype="edge"), "f4")


def signal_column(
    paths: Sequence[Path | None],
    reading: Reading,
    rate: float,
    complain: Callable[[int, UserError], None],
) -> Column:
    """A signal for each path, at `rate`, or without one at the rate that most of them have."""
    found: dict[int, tuple[Array, float]] = {}
    channels: list[str] = []
    for at, path in ((at, path) for at, path in enumerate(paths) if path):
        try:
            values, names, own = read_signal(path, reading)
            if names != (channels := channels or names):
                raise UserError(f"it has channels {names}, but earlier files have {channels}.")
            found[at] = values, own
        except UserError as error:
            complain(at, error)
    rates = [own for _, own in found.values()]
    rate = (rate or usual_rate(rates, [1] * len(rates))) if any(rates) else 0.0
    signals: list[Array | None] = [None] * len(paths)
    for at, (values, own) in found.items():
        try:
            signals[at] = resampled(values, max(1, round(len(values) / rows_per_step(own, rate))))
        except UserError as error:
            complain(at, error)
    return Column("signal", Column.of_items("signal", signals).values, channels, rate)


def read_signal(path: Path, reading: Reading) -> tuple[Array, list[str], float]:
    """(time, channels), their names and the rate, from `.npy` or from CSV with a row per step."""
    names, rate = [], 0.0
    if path.suffix.lower() == ".npy":
        if path.stat().st_size > limits.ARRAY_BYTES:
            raise UserError("it is over the limit of 4 GiB. Cut it into shorter signals.")
        try:
            values = np.array(np.load(path, mmap_mode="r"), "f4")
        except (ValueError, EOFError):
            raise UserError("it is not a NumPy array of numbers. Save it with np.save.") from None
        values = values[:, None] if values.ndim == 1 else values
    else:
        sheet = Sheet(path, reading.but(ignore=[]) if reading.legacy else reading, header=False)
        clock, clocks = (
            (None, {"time", "timestamp"}) if reading.legacy else find_clocks(sheet, sheet.names)
        )
        names, rate = sorted(set(sheet.names) - clocks), clock.rate(0, len(sheet)) if clock else 0.0
        values = np.array([sheet.numbers(name) for name in names], "f4").T
        if fatal := [problem for problem in sheet.problems if problem.fatal]:
            raise UserError(str(fatal[0]))
        if clock and len(clock.pauses):
            rate = clock.rate(0, int(clock.pauses[0])) or 1 / clock.step * clock.timed
    if values.ndim != 2 or not values.size:
        raise UserError(f"its shape is {values.shape}. Save it as (time, channels).")
    return fill_gaps(values), names or [str(index) for index in range(values.shape[1])], rate
