"""Each column's curve in a table's additive model, with its standard errors.

The errors are those of the Gaussian posterior under the descent's rough Hessian.
"""

from typing import Any

import numpy as np

from fedsift.common.records import Array
from fedsift.models.findings import Curve
from fedsift.schema import events, frame, tables
from fedsift.values import Moments, Schema
from strategies.maths.links import ClassLink, LogLink, NumberLink
from strategies.sift.estimators.progress import Progress

POINTS = 17
REACH = 2.0
"""A curve is given at so many points, within so many deviations of the mean."""
MOST_CURVES = 400
CHANGE = "change in the label"


def curves_of(progress: Progress, schema: Schema, event: str) -> list[Curve]:
    design, descent = progress.design, progress.descent
    scale = schema.moments[progress.modality]
    columns = tables.by_column(design.channels)
    contrasts = _contrasts(progress, schema, event)
    if len(columns) * len(contrasts) > MOST_CURVES:
        return []
    inverse = descent.inverse(descent.history[-1].curvature)
    curves = []
    for column, positions in columns.items():
        if not scale.variance[positions].any():
            continue
        where, values, reference = _grid(design.channels, positions, scale)
        cells = np.zeros((len(values) + 1, len(design.channels)))
        cells[:, positions] = np.vstack([reference, values]) - scale.mean[positions]
        matrix = design.matrix(cells / frame.deviation(scale))
        matrix = matrix[1:] - matrix[0]
        for measure, contrast in contrasts.items():
            scores = matrix @ descent.point @ contrast
            errors = inverse.errors(matrix, contrast) * descent.dispersion**0.5
            curves.append(
                Curve(
                    column=column,
                    measure=measure,
                    is_log=measure != CHANGE,
                    **where,
                    scores=_rounded(scores),
                    errors=_rounded(errors),
                )
            )
    return curves


def _contrasts(progress: Progress, schema: Schema, event: str) -> dict[str, Array]:
    """For each measure of which there are curves, what turns the model's outputs into it."""
    link = progress.design.link
    if isinstance(link, LogLink):
        return {"ratio of the label": np.array([link.rate])}
    if isinstance(link, NumberLink):
        return {CHANGE: np.array([link.deviation])}
    if not isinstance(link, ClassLink):
        return {"hazard ratio": np.ones(1)}
    if schema.has_two_classes:
        position = events.position_of_event(schema.classes, event)
        difference = link.to_logits[:, position] - link.to_logits[:, 1 - position]
        return {f"odds ratio of {schema.classes[position]}": difference}
    pairs = zip(schema.classes, link.to_logits.T, strict=True)
    return {f"odds ratio of {label}": contrast for label, contrast in pairs}


def _grid(
    channels: list[str], positions: list[int], scale: Moments
) -> tuple[dict[str, list[Any]], Array, Array]:
    """A curve's points or levels, the channels' values at each, and those at its zero."""
    means = scale.mean[positions].astype("f8")
    categories = [tables.category_of(channels[position]) for position in positions]
    if any(categories):
        values = np.eye(len(positions))
        levels = [category or "yes" for category in categories]
        return {"levels": levels}, values, values[means.argmax()]
    if frame.is_binary(scale)[positions[0]]:
        values = np.floor(means) + np.array([[0], [1]])
        return {"levels": [f"{value:g}" for (value,) in values]}, values, values[0]

    (mean,), deviation = means, float(scale.variance[positions[0]] ** 0.5)
    low = mean - REACH * deviation
    if mean > deviation / 4:  # most such columns are never negative
        low = max(low, 0)
    points = np.linspace(low, mean + REACH * deviation, POINTS)
    return {"points": _rounded(points, 6)}, points[:, None], means


def _rounded(values: Array, digits: int = 4) -> list[float]:
    return [float(f"{value:.{digits}g}") for value in values]
