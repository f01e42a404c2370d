"""`fedsift check` and `fedsift init`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fedsift.cli import options
from fedsift.common import files
from fedsift.common.words import counted, printable
from fedsift.config.settings import Config, Options, Settings
from fedsift.config.study import (
    CLIENT_APP,
    SERVER_APP,
    overrides,
    project_text,
    read_study,
    settings_text,
)
from fedsift.errors import UserError

_CUSTOM_PY = '''"""A place for your own strategy. To use it, set strategy = "custom:Custom"."""

from strategies import Bid, Round, Sift


class Custom(Sift):
    def select(self, round: Round) -> list[Bid]:
        return super().select(round)
'''


def check(
    path: Annotated[str, typer.Argument(help="One site's data, a folder of sites, or a study.")],
    sets: options.Sets = None,
) -> None:
    """Show how data is read and what it holds, then everything that is wrong with it."""
    from fedsift.data.checks import condensed, outliers
    from fedsift.data.checks.overview import overview, plans
    from fedsift.data.federation import open_federation

    is_study = (Path(path) / "pyproject.toml").is_file()
    config = read_study(Path(path)).config if is_study else {"data": path}
    settings = Settings.of(config | overrides(sets or []))
    federation = open_federation(settings)
    sites, problems = federation.check()
    fatal = [problem for problem in problems if problem.fatal]
    if not fatal:
        problems += outliers.in_other_units(sites)
    notes = condensed(problem for problem in problems if not (problem.fatal or problem.doubt))
    doubts = condensed(problem for problem in problems if problem.doubt and not problem.fatal)
    lines = [f"A site is {federation.about}."] if federation.about else []
    lines += [*plans(sites), "", *overview(sites)]
    lines += [f"Note: {note}" for note in notes]
    lines += [f"Doubt: {doubt}" for doubt in doubts]
    lines += [f"Problem: {problem}" for problem in fatal]
    print("\n".join(map(printable, lines)))
    if fatal:
        raise UserError(f"{path} has {counted(len(fatal), 'problem')}, listed above.")
    if doubts:
        print(f"{counted(len(doubts), 'doubt')} to look into. A run can start.")
    else:
        print("No problems.")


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

    project_file = folder / "pyproject.toml"
    if project_file.exists():
        raise UserError(f"{project_file} exists already. Choose another folder.")
    if "_" in folder.resolve().name:
        print(
            f"Note: `flwr run` may refuse a folder name with an underscore: {folder}",
            file=sys.stderr,
        )
    source = data if data == "watch" else str(Path(data).expanduser().resolve())
    out = folder.resolve() / "out"
    cli_config = options.given(sets, data=source, strategy=strategy, out=out)
    config: Config = open_study(None, cli_config).config | cli_config
    sys.path.append(str(folder.absolute()))
    chosen = configure(config)
    sites, problems = open_federation(chosen.settings).check()
    checks.refuse(problems)
    inferred: Config = {
        "strategy": chosen.settings.strategy,
        "sites": len(sites),
        "multi-label": any(samples.multi_label for samples in sites.values()),
    }
    strategy_classes = BUILT_IN | {cls.name: cls for cls in chosen.lineage()}
    values: Config = {}
    sections: dict[str, type[Options]] = {"": Settings}
    inherited_keys: set[str] = set()
    for name, cls in strategy_classes.items():
        values |= cls(config).config()
        sections[f"{name}."] = cls.Options
        inherited_keys.update(key for key, _ in cls.inherited())
    # An inherited option stands once, under its parent's name, since its own key would hide that.
    settings = settings_text(values | inferred, sections, omit=inherited_keys - set(cli_config))
    if not any(folder.glob("*.py")):  # Flower refuses a `fab-include` that matches nothing
        files.write(folder / "custom.py", _CUSTOM_PY)
    project = project_text(folder.resolve().name, settings, (SERVER_APP, CLIENT_APP), ["/*.py"])
    files.write(project_file, project)
    print(f"Wrote {project_file}, for {len(sites)} sites. Next: fedsift run {folder}")
