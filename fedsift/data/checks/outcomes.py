"""Labels that do not suit the task: numbers or survival run as classes, and faulty outcomes."""

import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.common.words import is_named
from fedsift.data.checks import outliers
from fedsift.data.checks.within_site import CELLS_PER_ROW
from fedsift.data.samples import EVENT, VALUE, Problem, Samples
from fedsift.schema import frame
from fedsift.schema.codings import LABELS

_NUMBER = re.compile(r"-?\d+([.,]\d+)?(e-?\d+)?")
_UNIT = r"(time|days?|weeks?|months?|years?|yrs)"
_FOLLOW_UP = re.compile(
    rf"time|days|weeks|months|duration|tte|.*follow.?up.*|{_UNIT}.?to.?(event|death).*"
    rf"|(fu|os|pfs|dfs|rfs|obs|event|(overall.?)?surv(ival)?).?{_UNIT}|time.?\(?(in.)?{_UNIT}\)?"
)
_EVENT = re.compile(r".*(died|dead|death|deceased|event|status|censor|relapse|recurrence).*")
_ANY_TIME = re.compile(rf"(.*[\W_])?({_UNIT}|duration)([\W_].*)?|.*time")
_AGE = re.compile(r"(.*[\W_])?age([\W_].*)?")
_FEWEST_VALUES = 10


def problems(samples: Samples, accept: Sequence[str]) -> Iterator[Problem]:
    if samples.outcomes is not None:
        yield from _faulty_outcomes(samples, samples.outcomes, accept)
    elif not (samples.multi_label or samples.for_anomalies):
        yield from _measurements_as_labels(samples, accept)
        yield from _survival_as_classes(samples, accept)


def between(sites: Mapping[str, Samples], accept: Sequence[str]) -> Iterator[Problem]:
    """Stop at outcomes that are in other units at some site, or are the same everywhere."""
    moments = {
        name: frame.moments(site.outcomes[site.labelled, None])
        for name, site in sites.items()
        if site.outcomes is not None and site.labelled.any()
    }
    if moments and not frame.pool([*moments.values()]).variance.any():
        cause = "The label, or the time followed, is the same in every row. Check its column."
        yield Problem("", cause)
    for name in frame.odd_ones(moments):
        mean, usual = moments[name].mean[0], np.median([site.mean for site in moments.values()])
        cause = (
            f"At '{name}' the label, or the time followed, is about {mean:.3g}, and at the median"
            f" site {usual:.3g}. Write it in one unit everywhere."
        )
        yield Problem.unless(LABELS in accept, "", cause, LABELS)


def are_wild(outcomes: Array) -> Array:
    """Which outcomes lie far from all others, as a code for a missing one does."""
    (low,), (high,) = outliers.bounds(outcomes[:, None])
    return np.asarray((outcomes < low) | (outcomes > high))


def _faulty_outcomes(samples: Samples, outcomes: Array, accept: Sequence[str]) -> Iterator[Problem]:
    is_number = samples.classes == [VALUE]
    name = samples.plan.column("label" if is_number else "follow-up") or "label"
    for row in np.flatnonzero(are_wild(outcomes) & samples.labelled)[:1]:
        code = f"{outcomes[row]:g}"
        cause = (
            f"{code} in '{name}' lies far from all other values, and is not trained on. If it means"
            f" missing, set missing={name}:{code}."
        )
        yield Problem.unless(LABELS in accept, samples.where(row), cause, LABELS)
    if is_number:
        yield from _copies_of_number(samples, outcomes, accept)
    elif samples.classes and EVENT not in samples.classes:
        cause = "it has no events, so it adds nothing to the model. If it has some, see 'event'."
        yield Problem.doubting(samples.source, cause)


def _copies_of_number(
    samples: Samples, outcomes: Array, accept: Sequence[str]
) -> Iterator[Problem]:
    rows = chunks.some(np.flatnonzero(samples.labelled), CELLS_PER_ROW)
    for name, values in _numeric_columns(samples):
        known = rows[np.isfinite(values[rows])]
        if len(np.unique(values[known])) < _FEWEST_VALUES or not np.ptp(outcomes[known]):
            continue
        if abs(np.corrcoef(values[known], outcomes[known])[0, 1]) > 0.9999:
            cause = f"column '{name}' is the label, or that in other units. Set ignore={name}."
            yield Problem.unless(is_named(name, accept), samples.source, cause, name)


def _measurements_as_labels(samples: Samples, accept: Sequence[str]) -> Iterator[Problem]:
    """Report numeric labels that rarely repeat, lie close together or thin out, unlike codes."""
    texts = [label for label in samples.classes if _NUMBER.fullmatch(label)]
    if len(texts) < max(_FEWEST_VALUES, 0.9 * len(samples.classes)):
        return
    sizes = dict(zip(dict.fromkeys(samples.labels), np.bincount(samples.kinds), strict=True))
    numbers = np.array([text.replace(",", ".") for text in texts], float)
    counts = np.array([sizes[text,] for text in texts])[np.argsort(numbers)]
    values = np.unique(numbers)

    singleton_share = np.mean(counts == 1)
    has_decimals = np.mean(values % 1 > 0) > 0.3
    dense = len(values) >= 30 and np.ptp(values) < 3 * len(values) * np.diff(values).min()
    cause = (
        f"its {len(texts)} labels, from {values[0]:g} to {values[-1]:g}, look like measurements."
        " Set task=regression to predict the number, or set label-column."
    )
    is_table = any(column.kind == "table" for column in samples.columns.values())
    is_unlike_codes = singleton_share >= 0.5 or (
        dense and singleton_share >= 0.05 and counts.max() > 3
    )
    is_measured = has_decimals and (singleton_share >= 0.5 or dense)
    is_counted = is_table and (is_unlike_codes or _thin_out(counts))
    if is_measured or is_counted:
        yield Problem.unless(LABELS in accept, samples.source, cause, LABELS)
    elif is_unlike_codes:
        yield Problem.doubting(samples.source, cause)


def _thin_out(counts: Array) -> bool:
    """Whether neighbouring values are about as frequent, and those at an end are rare."""
    roots = np.sqrt(counts)
    has_tail = 10 * min(counts[:2].max(), counts[-2:].max()) <= counts.max()
    return bool(has_tail and np.mean(np.diff(roots) ** 2) < 0.6 * roots.var())


def _survival_as_classes(samples: Samples, accept: Sequence[str]) -> Iterator[Problem]:
    """Stop at two classes beside a column that is named like a time of follow-up."""
    if len(samples.classes) != 2:
        return
    is_event = _EVENT.fullmatch(samples.plan.column("label"))
    for name, values in _numeric_columns(samples):
        is_time = is_event and _ANY_TIME.fullmatch(name) and not _AGE.fullmatch(name)
        if not (is_time or _FOLLOW_UP.fullmatch(name)) or (values < 0).any():
            continue
        if len(np.unique(values[:2000])) >= _FEWEST_VALUES:
            cause = (
                f"column '{name}' looks like a time of follow-up. For survival, set task=survival"
                f" and duration-column={name}; or else ignore={name}."
            )
            yield Problem.unless(is_named(name, accept), samples.source, cause, name)


def _numeric_columns(samples: Samples) -> Iterator[tuple[str, Array]]:
    table = samples.columns.get("table")
    if table and table.dense and table.kind == "table":
        names = set(samples.plan.columns("numbers"))
        pairs = zip(table.channels, table.values.T, strict=True)
        yield from (pair for pair in pairs if pair[0] in names)
