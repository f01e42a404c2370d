"""`fedsift status`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fedsift.report.status import read_status, status_text


def status(
    folder: Annotated[Path, typer.Argument(metavar="OUT|STORE", help="Either end's folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="For programs.")] = False,
) -> None:
    """Show where a coordinator or a site stands."""
    state = read_status(folder)
    print(json.dumps(state, indent=1) if as_json else status_text(state))
