"""`fedsift predict` and `fedsift adapt`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import fedsift
from fedsift import files
from fedsift.report.words import printable


def predict(
    model: Annotated[Path, typer.Argument(help="A model's folder.")],
    data: Annotated[Path, typer.Argument(help="One site's data, labels optional.")],
) -> None:
    """Write CSV: sample, prediction, then one probability per class."""
    sys.path.append(str(Path.cwd()))
    predictor = fedsift.load(model)
    found = predictor.predict(data)
    for note in found.notes:
        print(f"Note: {printable(note)}", file=sys.stderr)
    rows = zip(found.samples, found.labels, found.probabilities.tolist(), strict=True)
    body = ([sample, label, *(round(p, 6) for p in shares)] for sample, label, shares in rows)
    text = files.csv_text([["sample", "prediction", *predictor.classes], *body])
    sys.stdout.buffer.write(text.encode())


def adapt(
    model: Annotated[Path, typer.Argument(help="A model's folder, such as OUT/model.")],
    data: Annotated[Path, typer.Argument(help="One site's data, labelled or not.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the new model.")],
    prior: Annotated[
        str | None, typer.Option(metavar="local|uniform", help="[default: the study's]")
    ] = None,
) -> None:
    """Fit a model to one site's data, with no network."""
    from fedsift.api import adapting

    sys.path.append(str(Path.cwd()))
    print("\n".join(map(printable, adapting.adapt(model, data, out, prior))))
