"""The `fedsift` command. A user's mistake exits 2, a failed run 1."""

import io
import sys
from importlib import metadata
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from fedsift.cli import compare, consent, data, deploy, models, run, status
from fedsift.common import files, logs
from fedsift.common.words import printable_lines
from fedsift.errors import RunError, UserError


class _PlainHelpCommand(TyperCommand):
    """A command whose help has no escapes for Rich.

    Whenever Rich is installed, Typer 0.20 escapes the bracket of "[required]" and "[default: 3]"
    for it, even with `rich_markup_mode=None`, where Rich never reads the text.
    """

    def get_help(self, ctx: Any) -> str:
        return super().get_help(ctx).replace("\\[", "[")


app = typer.Typer(
    help="Federated learning for sites whose data differ and whose links are slow.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    run.run,
    compare.compare,
    data.check,
    data.init,
    models.predict,
    models.evaluate,
    models.explain,
    models.adapt,
    models.export,
    models.rollback,
    run.report,
    deploy.provision,
    deploy.serve,
    deploy.join,
    status.status,
    consent.keygen,
    consent.preview,
    consent.approve,
):
    app.command(cls=_PlainHelpCommand)(command)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"fedsift {metadata.version('fedsift')}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Declare the options that stand before any command."""


def main() -> None:
    logs.to_stderr()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console's code page lacks many letters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="fedsift")
    except (UserError, RunError, OSError) as error:
        print(printable_lines(f"Error: {error}"), file=sys.stderr)
        sys.exit(1 if isinstance(error, RunError) or files.is_disk_fault(error) else 2)
    except MemoryError:
        print("Error: the data does not fit into this machine's free memory.", file=sys.stderr)
        sys.exit(1)
