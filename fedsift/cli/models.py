"""What is done with a model: `predict`, `evaluate`, `explain`, `adapt`, `export`, `rollback`."""

import json
import math
import sys
from pathlib import Path
from typing import Annotated

import typer

from fedsift.common.words import printable
from fedsift.config.settings import parse_bytes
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
    at: Annotated[
        list[float] | None, typer.Option(metavar="TIME", help="Add survival at this time.")
    ] = None,
    events: Annotated[
        bool, typer.Option("--events", help="Write smoothed stretches: start, end, prediction.")
    ] = False,
) -> None:
    """Write CSV: a class with its probabilities, a number, a risk, or an anomaly's score."""
    from fedsift.api import predicting

    _allow_local_imports()
    thresholds, prevalences = _by_class(threshold), _by_class(prevalence)
    predicting.predict(model, data, flag, thresholds, prevalences, at or [], events)


def evaluate(
    model: Folder,
    data: Annotated[Path, typer.Argument(help="Labelled samples that it was not trained on.")],
    as_json: Annotated[bool, typer.Option("--json", help="For a program.")] = False,
    sensitivity: Annotated[
        str, typer.Option(metavar="SHARE", help="Find each class's threshold for this.")
    ] = "0.95",
    threshold: Thresholds = None,
    against: Annotated[
        Path | None, typer.Option(metavar="MODEL", help="Compare with this, on the same samples.")
    ] = None,
) -> None:
    """Score a model by class and by patient, with 95 % intervals."""
    from fedsift.api import evaluating
    from fedsift.report.evaluation import evaluation_text

    _allow_local_imports()
    wanted, thresholds = _parse_share(sensitivity), _by_class(threshold)
    scores = evaluating.evaluate(model, data, wanted, thresholds, against)
    print(json.dumps(scores, indent=1) if as_json else evaluation_text(scores))


def explain(
    model: Folder,
    data: Annotated[Path | None, typer.Argument(help="Samples whose answers to explain.")] = None,
) -> None:
    """Show what a model has learned; or, as CSV, each input's part in its answers."""
    from fedsift.api import explaining

    _allow_local_imports()
    if data:
        explaining.print_parts(model, data)
    else:
        print(explaining.learned(model))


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

    _allow_local_imports()
    print("\n".join(map(printable, adapting.adapt(model, data, out, prior))))


def export(
    model: Folder,
    file: Annotated[Path, typer.Argument(help="The file to write: FILE.onnx, or FILE.c.")],
    flash: Annotated[
        str | None,
        typer.Option("--size", metavar="BYTES", help="Fit C into this much flash: 64kB."),
    ] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Samples on which to check the C file.")
    ] = None,
) -> None:
    """Write a model as an ONNX file, or as C with its header, from raw input to answers."""
    from fedsift.export import export

    _allow_local_imports()
    limit = None if flash is None else parse_bytes(flash.strip())
    if isinstance(limit, str) and limit.isdecimal():
        limit = int(limit)
    elif isinstance(limit, str):
        raise UserError(f"--size cannot be '{flash}'. Give bytes with their unit, such as 64kB.")
    print("\n".join(map(printable, export(model, file, limit, data))))


def rollback(
    store: Annotated[Path, typer.Argument(help="A site's store, such as BUNDLE/store.")],
) -> None:
    """Go back to a site's model before the last one. A second time undoes that."""
    from fedsift.storage import installed

    if (store / "site.json").exists():
        store /= "store"
    installed.roll_back(store)
    print(printable(f"{store / 'model'} is the earlier model again. This command undoes that too."))


def _allow_local_imports() -> None:
    """Make the current folder importable, since a model may name a module:factory in it."""
    sys.path.append(str(Path.cwd()))


def _by_class(pairs: list[str] | None) -> dict[str, float]:
    """Parse CLASS=SHARE pairs. A class's name may itself hold an equals sign."""
    pairs = pairs or []
    if malformed := [pair for pair in pairs if "=" not in pair]:
        raise UserError(f"'{malformed[0]}' names no class. Write CLASS=0.1.")
    shares = {}
    for pair in pairs:
        name, _, text = pair.rpartition("=")
        shares[name] = _parse_share(text)
    return shares


def _parse_share(text: str) -> float:
    """Parse a number from 0 to 1, written as 0.95, 0,95 or 95%."""
    try:
        share = float(text.replace(",", ".").strip().removesuffix("%"))
    except ValueError:
        share = math.nan
    if "%" in text:
        share /= 100
    if not 0 <= share <= 1:
        raise UserError(f"'{text}' is no share. Write a number from 0 to 1, or one like 95%.")
    return share
