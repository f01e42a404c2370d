"""A study: a Flower app folder whose `[tool.flwr.app.config]` holds the settings."""

import json
import re
import sys
import textwrap
import tomllib
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedsift.common.references import is_reference
from fedsift.config.settings import Config, Options
from fedsift.errors import UserError

SERVER_APP, CLIENT_APP = "server_app:app", "client_app:app"
_OUR_PACKAGES = ("fedsift", "strategies", "server_app", "client_app")
_PATH_KEYS = ("data", "out", "validate", "embedder", "text-embedder", "audio-embedder")


@dataclass(frozen=True)
class Study:
    folder: Path
    config: Config = field(default_factory=dict)
    server_app: str = SERVER_APP
    client_app: str = CLIENT_APP
    site_classes: list[str] = field(default_factory=list)
    """Once the study is checked: its own recipe, method and statistics."""

    def site_code(self) -> list[str]:
        """References to the study's own code that sites must run."""
        models = [
            str(value)
            for key, value in self.config.items()
            if key.endswith(("embedder", "encoder"))
        ]
        return [name for name in [*models, *self.site_classes] if is_reference(name)]

    def make_importable(self) -> None:
        """Let references name the study's own files. Installed packages still come first."""
        for folder in (self.folder.absolute(), Path.cwd()):
            if str(folder) not in sys.path:
                sys.path.append(str(folder))


def read_study(folder: Path) -> Study:
    """Read a study's pyproject.toml. Relative paths in it are resolved against its folder."""
    path = folder / "pyproject.toml"
    try:
        project = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        app = project["tool"]["flwr"]["app"]
    except (FileNotFoundError, NotADirectoryError, KeyError):
        raise UserError(
            f"{folder} is not a study: it has no pyproject.toml with [tool.flwr.app]. Make one"
            " with `fedsift init`, or give data with --data."
        ) from None
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}. Correct it.") from None
    if project.get("project", {}).get("name") != "fedsift":
        _refuse_shadowing(folder)
    config = dict(_flattened(app.get("config", {})))
    for key in _PATH_KEYS:
        value = config.get(key)
        if isinstance(value, str) and value not in ("", "auto", "watch"):
            local_path = folder / Path(value).expanduser()
            if key in ("data", "out") or local_path.is_dir():  # an embedder may be a hub's name
                config[key] = str(local_path.resolve())
    apps = app.get("components", {})
    return Study(
        folder, config, apps.get("serverapp", SERVER_APP), apps.get("clientapp", CLIENT_APP)
    )


def _refuse_shadowing(folder: Path) -> None:
    """Raise UserError if a module in the study has the name of one of our packages."""
    for name in _OUR_PACKAGES:
        for module in (folder / f"{name}.py", folder / name / "__init__.py"):
            if module.exists():
                raise UserError(f"{module} would hide fedsift's own '{name}'. Rename it.")


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterable[tuple[str, Any]]:
    """The items of nested TOML tables, under dotted keys."""
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def overrides(pairs: Iterable[str]) -> Config:
    """Parse `KEY=VALUE` pairs. Values lose their quotes but stay text, for the setting to read."""
    config: Config = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise UserError(f"--set {pair} has no value. Write --set {pair}=VALUE.")
        config[key.strip()] = re.sub(r"""^(["'])(.*)\1$""", r"\2", value.strip())
    return config


def toml_value(value: object) -> str:
    """A value as TOML, which writes these as JSON does, except that DEL must be escaped."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def settings_text(
    values: Mapping[str, Any], sections: Mapping[str, type[Options]], omit: Container[str] = ()
) -> str:
    """TOML for every setting in `sections`, which are keyed by prefix, under its description."""
    lines = []
    for prefix, options in sections.items():
        fields = options.keys()
        for key, definition in fields.items():
            full_key = prefix + key
            if full_key in omit:
                continue
            lines += textwrap.wrap(
                definition.description or key, 100, initial_indent="# ", subsequent_indent="# "
            )
            lines.append(f"{full_key} = {toml_value(values.get(full_key, definition.default))}")
        if fields:
            lines.append("")
    return "\n".join(lines)


def project_text(name: str, settings: str, apps: tuple[str, str], files: list[str]) -> str:
    """A study's pyproject.toml. Of its folder, only `files` travel to sites."""
    slug = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:24]
    project_name = f"study-{slug}" if slug else "study"
    return f"""[project]
name = "{project_name}"
version = "1.0.0"
description = "A fedsift study"
dependencies = []  # every machine has fedsift installed

[tool.flwr.app]
publisher = "fedsift"
fab-include = {toml_value(files)}  # all that is sent to sites, beside this file

[tool.flwr.app.components]
serverapp = {toml_value(apps[0])}
clientapp = {toml_value(apps[1])}

[tool.flwr.app.config]
{settings}"""
