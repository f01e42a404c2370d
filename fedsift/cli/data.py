"""`fedsift check` and `fedsift init`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fedsift.cli import options
from fedsift.common import files
from fedsift.common.words import printable
from fedsift.config.settings import Config, Settings
from fedsift.config.study import (
    CLIENT_APP,
    SERVER_APP,
    overrides,
    project_text,
    read_study,
    settings_text,
)
from fedsift.errors import UserError

_OWN_STRATEGY = '''"""A place for your own strategy. To use it, set strategy = "custom:Custom"."""

from strategies import Bid, Round, Sift


class Custom(Sift):
    def select(self, round: Round) -> list[Bid]:
        return super().select(round)
'''


def check(
    path: Annotated[str, typer.Argument(help="One site's data, a folder of sites, or a study.")],
    sets: options.Sets = None,
) -> None:
    """Show what data holds, then everything that is wrong with it."""
    from fedsift.data.checks import condensed, outliers
    from fedsift.data.checks.overview import overview
    from fedsift.data.federation import open_federation

    is_study = (Path(path) / "pyproject.toml").is_file()
    config = read_study(Path(path)).config if is_study else {"data": path}
    sites, problems = open_federation(Settings.of(config | overrides(sets or []))).check()
    fatal = [problem for problem in problems if problem.fatal]
    problems += [] if fatal else outliers.in_other_units(sites)
    notes = condensed(p for p in problems if not (p.fatal or p.doubt))
    doubts = condensed(p for p in problems if p.doubt and not p.fatal)
    lines = [*overview(sites), *(f"Note: {note}" for note in notes)]
    lines += [*(f"Doubt: {doubt}" for doubt in doubts), *(f"Problem: {each}" for each in fatal)]
    if not fatal:
        raised = f"{len(doubts)} doubt{'s' * (len(doubts) > 1)} to look into. A run can start."
        lines.append(raised if doubts else "No problems.")
    print("\n".join(map(printable, lines)))
    if fatal:
        raise UserError(f"{path} has {len(fatal)} problem{'s' * (len(fatal) > 1)}, listed above.")


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write the study.")],
    data: Annotated[str, typer.Option(metavar="PATH", help="One entry per site.")],
    strategy: options.Strategy = None,
    sets: options.Sets = None,
) -> None:
    """Write a study that `fedsift run DIR` and `flwr run DIR` both accept."""
    from fedsift.api.studies import open_study
    from fedsift.data import checks
    from fedsift.data.federation import open_federation
    from server_app.catalogue import BUILT_IN, configure

    if (folder / "pyproject.toml").exists():
        raise UserError(f"{folder / 'pyproject.toml'} exists already. Choose another folder.")
    if "_" in folder.resolve().name:
        print(
            f"Note: `flwr run` may refuse a folder name with an underscore: {folder}",
            file=sys.stderr,
        )
    source = data if data == "watch" else str(Path(data).expanduser().resolve())
    out = folder.resolve() / "out"
    given = options.given(sets, data=source, strategy=strategy, out=out)
    config: Config = open_study(None, given).config | given
    sys.path.append(str(folder.absolute()))
    chosen = configure(config)
    sites, problems = open_federation(chosen.settings).check()
    checks.refuse(problems)
    inferred: Config = {
        "strategy": chosen.settings.strategy,
        "sites": len(sites),
        "multi-label": any(samples.multi_label for samples in sites.values()),
    }
    known = BUILT_IN | {each.name: each for each in chosen.lineage()}
    values = {key: value for each in known.values() for key, value in each(config).config().items()}
    sections = {"": Settings} | {f"{name}.": each.Options for name, each in known.items()}
    # An inherited option stands once, under its parent's name, since its own key would hide that.
    inherited = {own for each in known.values() for own, _ in each.inherited()} - set(given)
    settings = settings_text(values | inferred, sections, inherited)
    if not any(folder.glob("*.py")):  # Flower refuses a `fab-include` that matches nothing
        files.write(folder / "custom.py", _OWN_STRATEGY)
    files.write(
        folder / "pyproject.toml",
        project_text(folder.resolve().name, settings, (SERVER_APP, CLIENT_APP), ["/*.py"]),
    )
    print(f"Wrote {folder / 'pyproject.toml'}, for {len(sites)} sites. Next: fedsift run {folder}")
