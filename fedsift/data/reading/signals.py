"""Signals that are a file each, and bringing signals to one rate."""

from collections.abc import Callable, Sequence
from math import gcd
from pathlib import Path

import numpy as np

from fedsift import limits
from fedsift.common.records import Array
from fedsift.data.columns import Column, fill_gaps
from fedsift.data.formats.sheet import Sheet
from fedsift.data.planning.clocks import plan_clocks
from fedsift.data.planning.roles import plan_roles
from fedsift.data.reading.streams import clock_of
from fedsift.errors import UserError
from fedsift.values import Reading, ReadingPlan, Shape, same_rate

MOST_RESAMPLING = 100
"""Past this factor a clock is more likely misread than a device that different."""


def usual_rate(rates: Sequence[float] | Array, rows: Sequence[int] | Array) -> float:
    """The median of the known rates, weighted by their numbers of rows, to three figures."""
    order = np.argsort(rates)
    weights = np.asarray(rows) * (np.asarray(rates) > 0)
    cumulative = np.cumsum(weights[order])
    if not len(order) or not cumulative[-1]:
        return 0.0
    median = rates[order[np.searchsorted(cumulative, cumulative[-1] / 2)]]
    return float(f"{median:.3g}")


def rows_per_step(rate: float, wanted: float) -> float:
    """The ratio of two rates. 1 if either is unknown, or they differ by a clock's usual error."""
    if not (rate and wanted) or same_rate(rate, wanted):
        return 1.0
    if not 1 / MOST_RESAMPLING <= rate / wanted <= MOST_RESAMPLING:
        raise UserError(
            f"its clock gives {rate:.3g} Hz, too far from {wanted:.3g} Hz to be resampled. Check"
            " the clock's unit, and write it in the header, as in 'time (ms)'."
        )
    return rate / wanted


def resampled(signals: Array, length: int) -> Array:
    """Resample (..., time, channels) to `length` steps, with a filter against aliasing."""
    if signals.shape[-2] == length:
        return signals
    from scipy.signal import resample_poly

    mean = signals.mean(axis=-2, keepdims=True)
    common = gcd(length, signals.shape[-2])
    up, down = length // common, signals.shape[-2] // common
    return np.asarray(mean + resample_poly(signals - mean, up, down, -2, padtype="edge"), "f4")


def signal_column(
    paths: Sequence[Path | None],
    reading: Reading,
    shape: Shape | None,
    complain: Callable[[int, UserError], None],
) -> Column:
    """Read a signal from each path, at a model's rate, the setting's, or that of most.

    `complain` is called with the index and the error of each file that fails.
    """
    rate = shape.rate if shape else reading.rate
    recorded: dict[int, tuple[Array, float]] = {}
    channels: list[str] = []
    for index, path in enumerate(paths):
        if path is None:
            continue
        try:
            values, names, file_rate = read_signal(path, reading, shape.channels if shape else ())
            if channels and names != channels:
                raise UserError(f"it has channels {names}, but earlier files have {channels}.")
            channels = names
            recorded[index] = values, file_rate
        except UserError as error:
            complain(index, error)
    rates = [file_rate for _, file_rate in recorded.values()]
    if not any(rates):
        rate = 0.0
    elif not rate:
        rate = usual_rate(rates, [1] * len(rates))
    signals: list[Array | None] = [None] * len(paths)
    for index, (values, file_rate) in recorded.items():
        try:
            length = max(1, round(len(values) / rows_per_step(file_rate, rate)))
            signals[index] = resampled(values, length)
        except UserError as error:
            complain(index, error)
    return Column("signal", Column.of_items("signal", signals).values, channels, rate)


def read_signal(
    path: Path, reading: Reading, known: Sequence[str] = ()
) -> tuple[Array, list[str], float]:
    """Read (time, channels), their names and the rate, from `.npy` or a sheet with a row per step.

    `known` are a model's channels.
    """
    names: list[str] = []
    rate = 0.0
    if path.suffix.lower() == ".npy":
        values = _read_npy(path)
    else:
        values, names, rate = _read_sheet(path, reading, known)
    if values.ndim != 2 or not values.size:
        raise UserError(f"its shape is {values.shape}. Save it as (time, channels).")
    return fill_gaps(values), names or [str(index) for index in range(values.shape[1])], rate


def _read_npy(path: Path) -> Array:
    if path.stat().st_size > limits.ARRAY_BYTES:
        raise UserError("it is over the limit of 4 GiB. Cut it into shorter signals.")
    try:
        values = np.array(np.load(path, mmap_mode="r"), "f4")
    except (ValueError, EOFError):
        raise UserError("it is not a NumPy array of numbers. Save it with np.save.") from None
    return values[:, None] if values.ndim == 1 else values


def _read_sheet(
    path: Path, reading: Reading, known: Sequence[str]
) -> tuple[Array, list[str], float]:
    sheet = Sheet(path, reading, header=False)
    others = sorted(set(sheet.names) - set(known))
    plan = ReadingPlan(decisions=[*plan_roles(others, reading), *plan_clocks(sheet, others, [])])
    clock = clock_of(sheet, plan)
    names = sorted(set(sheet.names) - {decision.name for decision in plan.decisions})
    values = np.array([sheet.numbers(name) for name in names], "f4").T
    if fatal := [problem for problem in sheet.problems if problem.fatal]:
        raise UserError(str(fatal[0]))
    if clock is None or not clock.timed:
        return values, names, 0.0
    if len(clock.pauses):
        return values, names, clock.rate(0, int(clock.pauses[0])) or 1 / clock.step
    return values, names, clock.rate(0, len(sheet))
