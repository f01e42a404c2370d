"""Labels that are no classes: a number, whether an event was seen after some time, or a fault."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from fedsift.common.records import Array
from fedsift.common.words import is_named, some
from fedsift.data.formats.cells import Words
from fedsift.data.samples import ANOMALY, CENSORED, EVENT, NORMAL, VALUE, Labels, Problem, Samples
from fedsift.errors import UserError
from fedsift.schema import events
from fedsift.values import Reading

_MOST_PLACES = 1000
_LARGEST = 1e14
_NORMAL = re.compile(r"normal|nominal|ok|okay|good|healthy|baseline|none|no|false|0(\.0*)?")
_FAULT = re.compile(r".*(anomal|abnormal|fault|fail|defect).*|bad|nok|yes|true|1(\.0*)?")


def with_outcomes(samples: Samples, reading: Reading) -> Samples:
    """The samples with their labels as the task has them. Classes stay as they are."""
    if not reading.task:
        return samples
    if samples.multi_label:
        raise UserError(f"{samples.source} has several labels per sample, and the task has one.")
    if reading.task == "anomaly":
        return _with_faults(samples, reading)
    if reading.task == "regression":
        return _with_numbers(samples)
    return _with_events(samples, reading)


def mean_labels(label: Words, starts: Array, lengths: Array) -> list[Labels]:
    """For each window of a recording, the mean of its rows' labels, if it has any."""
    numbers = _numbers(label.texts)[label.codes]
    totals = np.r_[0, np.nancumsum(numbers)]
    counts = np.r_[0, np.cumsum(~np.isnan(numbers))]
    ends = starts + lengths
    pairs = zip(totals[ends] - totals[starts], counts[ends] - counts[starts], strict=True)
    return [(f"{total / count:.10g}",) if count else () for total, count in pairs]


def _numbers(texts: list[str]) -> Array:
    return np.asarray(pd.to_numeric(np.array(texts, object), errors="coerce"), "f8")


def _with_numbers(samples: Samples) -> Samples:
    numbers = _numbers(["".join(labels) for labels in samples.labels])
    is_number = np.abs(numbers) < _LARGEST
    cause = "its label is no number. Correct it, or leave it empty; or leave task=regression out."
    return replace(
        samples,
        labels=[(VALUE,) if known else () for known in is_number.tolist()],
        outcomes=np.where(is_number, numbers, np.nan),
        problems=samples.problems + _at(samples, samples.labelled & ~is_number, cause),
    )


def _with_events(samples: Samples, reading: Reading) -> Samples:
    durations = samples.outcomes
    if durations is None:
        if samples.classes:
            wanted = some(reading.duration_column)
            raise UserError(f"{samples.source} has no column '{wanted}'. See 'duration-column'.")
        return samples
    if "cens" in (label_column := samples.plan.column("label")) and not reading.event:
        raise UserError(
            f"{samples.source}: in '{label_column}', 1 may mean the event or censoring. Set event=1"
            " or event=0, for the value that means the event."
        )
    try:
        seen = events.seen_events(samples.classes, reading.event)
    except UserError as error:
        raise UserError(f"{samples.source}: {error}") from None
    names: dict[Labels, Labels] = {
        (label,): (EVENT if label in seen else CENSORED,) for label in samples.classes
    }

    labelled, column = samples.labelled, samples.plan.column("follow-up")
    missing = f"it has a label, and no time in '{column}'. Fill that in, or empty the label too."
    negative = f"its time in '{column}' is negative or infinite. Check its dates."
    problems = _at(samples, labelled & np.isnan(durations), missing)
    problems += _at(samples, labelled & ((durations < 0) | (durations >= _LARGEST)), negative)
    return replace(
        samples,
        labels=[names.get(labels, ()) for labels in samples.labels],
        problems=samples.problems + problems,
    )


def _with_faults(samples: Samples, reading: Reading) -> Samples:
    """A sample is normal, unless its label says otherwise."""
    classes = samples.classes
    if reading.normal:
        normal = {label for label in classes if is_named(label, reading.normal)}
    else:
        normal = {label for label in classes if _NORMAL.fullmatch(label.casefold())}
    is_clear = (
        normal or reading.normal or all(_FAULT.fullmatch(name.casefold()) for name in classes)
    )
    if not is_clear:
        raise UserError(
            f"{samples.source} has the labels {some(classes)}, and none says that it is normal."
            " Name those that are in the setting 'normal', or set normal=* if all are."
        )
    labels: list[Labels] = [
        (NORMAL if normal.issuperset(labels) else ANOMALY,) for labels in samples.labels
    ]
    return replace(samples, labels=labels, for_anomalies=True)


def _at(samples: Samples, faulty: Array, cause: str) -> list[Problem]:
    return [Problem(samples.where(row), cause) for row in np.flatnonzero(faulty)[:_MOST_PLACES]]
