"""`fedsift predict`, `evaluate`, `adapt` and `export`: what is done with a model."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from fedsift.common.optional import require
from fedsift.common.words import printable, size
from fedsift.errors import UserError

Folder = Annotated[Path, typer.Argument(help="A model's folder, such as OUT/sites/NAME/model.")]
Thresholds = Annotated[
    list[str] | None,
    typer.Option(metavar="CLASS=P", help="Answer this class from that probability on."),
]
Prevalences = Annotated[
    list[str] | None,
    typer.Option(metavar="CLASS=SHARE", help="How common the class is where the model is used."),
]


def predict(
    model: Folder,
    data: Annotated[str, typer.Argument(help="One site's data, or - for CSV rows on stdin.")],
    flag: Annotated[bool, typer.Option("--flag", help="Add a last column, `unfamiliar`.")] = False,
    threshold: Thresholds = None,
    prevalence: Prevalences = None,
) -> None:
    """Write CSV: sample, prediction, then one probability per class."""
    from fedsift.api import predicting

    _find_own_modules()
    predicting.predict(model, data, flag, _by_class(threshold), _by_class(prevalence))


def evaluate(
    model: Folder,
    data: Annotated[Path, typer.Argument(help="Labelled samples that it was not trained on.")],
    as_json: Annotated[bool, typer.Option("--json", help="For a program.")] = False,
    sensitivity: Annotated[
        str, typer.Option(metavar="SHARE", help="Find each class's threshold for this.")
    ] = "0.95",
    threshold: Thresholds = None,
) -> None:
    """Score a model by class and by patient, with 95 % intervals."""
    from fedsift.api import evaluating
    from fedsift.report.evaluation import evaluation_text

    _find_own_modules()
    found = evaluating.evaluate(model, data, _share(sensitivity), _by_class(threshold))
    print(json.dumps(found, indent=1) if as_json else evaluation_text(found))


def adapt(
    model: Folder,
    data: Annotated[Path, typer.Argument(help="One site's data, labelled or not.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the new model.")],
    prior: Annotated[
        str | None, typer.Option(metavar="local|uniform", help="[default: the study's]")
    ] = None,
) -> None:
    """Fit a model to one site's data, with no network."""
    from fedsift.api import adapting

    _find_own_modules()
    print("\n".join(map(printable, adapting.adapt(model, data, out, prior))))


def export(
    model: Folder,
    file: Annotated[Path, typer.Argument(metavar="FILE.onnx", help="The file to write.")],
) -> None:
    """Write a model as one ONNX file, from raw input to probabilities."""
    require("onnx", "Exporting")
    require("onnxruntime", "Exporting")
    from fedsift.export import export

    _find_own_modules()
    print(printable(f"Wrote {file}: {size(export(model, file))}."))


def _find_own_modules() -> None:
    """A study may have named a module:factory."""
    sys.path.append(str(Path.cwd()))


def _by_class(pairs: list[str] | None) -> dict[str, float]:
    if odd := [pair for pair in pairs or () if "=" not in pair]:
        raise UserError(f"'{odd[0]}' names no class. Write CLASS=0.1.")
    return {name: _share(text) for name, _, text in (p.rpartition("=") for p in pairs or ())}


def _share(text: str) -> float:
    try:
        number = float(text.replace(",", ".").strip().removesuffix("%"))
    except ValueError:
        number = -1
    if not 0 <= (share := number / (100 if "%" in text else 1)) <= 1:
        raise UserError(f"'{text}' is no share. Write a number from 0 to 1, or one like 95%.")
    return share
