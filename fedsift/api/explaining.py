"""`fedsift explain`: what a model has learned, or each input's part in its answers."""

import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedsift.api.predicting import print_csv
from fedsift.common import chunks
from fedsift.common.records import Array
from fedsift.common.words import printable, some, table
from fedsift.data import checks
from fedsift.data.reading.sites import read_site
from fedsift.inference.deciding import Decider
from fedsift.inference.parts import parts_of
from fedsift.inference.predictor import Predictions, answer, conformed, reading_of
from fedsift.models.model import Model
from fedsift.report import findings
from fedsift.storage.models import open_model

_CELLS_PER_SAMPLE = 200
_MOST_NAMED = 10


def learned(folder: Path) -> str:
    return "\n\n".join(_paragraphs(open_model(folder)))


def _paragraphs(model: Model) -> Iterator[str]:
    if model.reading.task == "anomaly":
        yield _wrapped(
            f"The model knows what is normal in {some(model.modalities)}. For the channel that is"
            " off in each anomaly, and whether it drifted: fedsift explain MODEL DATA"
        )
        return
    curves = [
        curve.model_dump() for shared in model.origin.additive.values() for curve in shared.curves
    ]
    if curves:
        yield _wrapped(
            "Each column in the shared additive model, with the others held still, against its mean"
            " or its commonest category. The bands are approximate. A site's model may add its own."
        )
        yield table(findings.curves_table(curves))
    else:
        yield _wrapped(
            f"The model reads {some(model.modalities)}, and has no curves. Those take a table with"
            " named columns and enough rows, from sift without epsilon."
        )
    if model.origin.effects:
        effects = model.origin.effects.model_dump()
        yield "The study's plain regression, with each term adjusted for the others and the site."
        yield table(findings.effects_table(effects))
        yield "\n".join(map(_wrapped, findings.effects_notes(effects)))
    yield "For each input's part in an answer: fedsift explain MODEL DATA"


def _wrapped(text: str) -> str:
    return textwrap.fill(printable(text), 100)


def print_parts(folder: Path, data: Path) -> None:
    """Print a CSV row for each sample, and on stderr the inputs by their mean impact."""
    model = open_model(folder)
    samples = conformed(read_site(data, reading_of(model), model.expected()), model)
    checks.refuse(checks.undecodable(samples))
    if model.reading.task == "anomaly":
        _print_causes(answer(model, samples, Decider(model)))
        return
    totals: list[Array] = []
    for rows in chunks.batches(len(samples), _CELLS_PER_SAMPLE):
        batch = samples.take(rows, keep_empty=True)
        names, of, usual, values = parts_of(model, batch)
        if not totals:
            print_csv([["sample", "of", "answer", "usual", *names]])
        numbers = np.c_[usual + values.sum(axis=1), usual, values]
        print_csv(
            [sample, what, *(float(f"{number:.6g}") for number in row)]
            for sample, what, row in zip(batch.ids, of, numbers, strict=True)
        )
        totals.append(np.abs(values).sum(axis=0))

    impacts = np.sum(totals, axis=0) / len(samples)
    ranked = [f"{names[index]} {impacts[index]:.3g}" for index in np.argsort(-impacts)]
    for note in checks.condensed(samples.problems):
        print(printable(f"Note: {note}"), file=sys.stderr)
    print(f"Shapley impact, the mean size of a part: {some(ranked, _MOST_NAMED)}.", file=sys.stderr)


def _print_causes(predictions: Predictions) -> None:
    columns = {
        "sample": predictions.samples,
        "prediction": predictions.labels,
        "score": [float(f"{score:.6g}") for score in predictions.estimates["score"]],
        "channel": predictions.channels,
        "cause": predictions.causes,
    }
    print_csv([[*columns], *zip(*columns.values(), strict=True)])
