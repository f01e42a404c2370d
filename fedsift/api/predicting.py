"""`fedsift predict`: CSV on stdout, with a row for each sample or for each event."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from io import BufferedIOBase
from pathlib import Path
from typing import cast

from fedsift.api.monitor import TOO_OLD, Monitor
from fedsift.common import files
from fedsift.common.words import printable_lines
from fedsift.data.planning.roles import without_labels
from fedsift.data.reading.live import read_live
from fedsift.data.reading.sites import read_site
from fedsift.data.samples import ANOMALY, NORMAL, Samples
from fedsift.errors import UserError
from fedsift.inference import events
from fedsift.inference.deciding import Decider, Shares
from fedsift.inference.diagnosis import Diagnosis
from fedsift.inference.predictor import Predictions, answer, reading_of
from fedsift.models.model import Model
from fedsift.storage.models import open_model

Row = Sequence[object]


def predict(
    folder: Path,
    data: str,
    flag: bool,
    threshold: Shares,
    prevalence: Shares,
    at: Sequence[float],
    as_events: bool = False,
) -> None:
    """Print CSV for `data`, which is a path, or '-' for stdin.

    Samples that cannot be read raise a UserError, but only once the rest are answered.
    """
    model = open_model(folder)
    decider, reading = Decider(model, threshold, prevalence, at), reading_of(model)
    if flag and not model.detectors:
        raise UserError(f"--flag cannot be used: {TOO_OLD}")
    if as_events and (flag or reading.has_outcomes):
        raise UserError("--events takes a model of classes or of anomalies, and no --flag.")
    live = data == "-"
    batches: Iterable[Samples]
    if live:
        batches = read_live(cast(BufferedIOBase, sys.stdin.buffer), reading, model.expected())
    else:
        chosen = without_labels(reading) if as_events else reading
        batches = [read_site(Path(data), chosen, model.expected())]

    monitor = Monitor(live)
    answers = _answers(model, batches, decider, monitor, live)
    if as_events:
        _print_events(model, answers, is_plain=not (threshold or model.schema_.multi_label))
    else:
        for index, predictions in enumerate(answers):
            header = [] if index else [_header(model.classes, predictions, flag)]
            print_csv([*header, *_rows(predictions, flag)])
    monitor.close(bool(model.detectors))


def print_csv(rows: Iterable[Row]) -> None:
    text = files.csv_text(rows)
    if sys.stdout.isatty():
        text = printable_lines(text.replace("\r\n", "\n"))
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def _answers(
    model: Model, batches: Iterable[Samples], decider: Decider, monitor: Monitor, live: bool
) -> Iterator[Predictions]:
    """Those of each batch that has any. An interrupt is the usual end of a stream."""
    diagnosis = Diagnosis(model)
    with suppress(KeyboardInterrupt) if live else nullcontext():
        for samples in batches:
            predictions = answer(model, samples, decider, skip=True, diagnosis=diagnosis)
            if predictions.samples:
                yield predictions
            monitor.add(predictions)


def _header(classes: list[str], predictions: Predictions, flag: bool) -> list[str]:
    header = ["sample", "prediction"] if predictions.labels else ["sample"]
    header += [*classes, *predictions.estimates]
    return [*header, "unfamiliar"] if flag else header


def _rows(predictions: Predictions, flag: bool) -> Iterable[Row]:
    for index, probabilities in enumerate(predictions.probabilities.tolist()):
        row: list[object] = [predictions.samples[index], *predictions.labels[index : index + 1]]
        row += [round(probability, 6) for probability in probabilities]
        row += [float(f"{column[index]:.9g}") for column in predictions.estimates.values()]
        if flag and predictions.unfamiliar is not None:
            row.append(int(predictions.unfamiliar[index]))
        yield row


def _print_events(model: Model, answers: Iterable[Predictions], is_plain: bool) -> None:
    """If an answer `is_plain`ly the likeliest class, the probabilities say how sure it is."""
    has_windows = any(
        shape.kind == "signal" and not shape.ragged for shape in model.shapes.values()
    )
    smoother = events.Smoother(model.reading.stride / model.reading.window if has_windows else 1)
    print_csv([["start", "end", "prediction"]])
    for predictions in answers:
        for index, place in enumerate(predictions.places):
            if model.classes and is_plain:
                row = predictions.probabilities[index].tolist()
                chances = dict(zip(model.classes, row, strict=True))
            elif model.classes:
                chances = {"": 0.0, predictions.labels[index]: 1.0}
            else:
                chance = events.chance_of_anomaly(float(predictions.estimates["score"][index]))
                chances = {NORMAL: 1 - chance, ANOMALY: chance}
            if ended := [*smoother.add(place, chances)]:
                print_csv(map(events.in_words, ended))
    print_csv(map(events.in_words, smoother.close()))
