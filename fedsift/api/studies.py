"""From a study's folder and the settings laid over it, to checked settings and an output folder."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedsift.common.references import is_reference, reference_to
from fedsift.config.settings import DEMO, Config, Layout, Settings
from fedsift.config.study import Study, read_study
from fedsift.data.federation import HELD, holding, open_federation
from fedsift.errors import UserError
from fedsift.inference.predictor import reading_of
from fedsift.models.designs import architecture
from fedsift.storage.models import open_model
from fedsift.values import Kind, Terms
from server_app.catalogue import configure
from strategies.recipe import own_code


def open_study(folder: Path | None, given: Config) -> Study:
    """With no folder and no data, the study is the demo."""
    study = read_study(folder) if folder else Study(Path.cwd(), {} if "data" in given else DEMO)
    study.make_importable()
    return study


def checked(study: Study, given: Config, also: Sequence[str] = ()) -> Study:
    """The study with every setting of its strategy filled in and of the right type."""
    others = [*also, *([str(study.config["strategy"])] if "strategy" in study.config else [])]
    strategy = configure(_with_model_settings(study.config | given), others)
    config = strategy.config() | {"strategy": strategy.settings.strategy}
    return replace(study, config=config, site_classes=own_code(strategy.run_terms()))


def _with_model_settings(config: Config) -> Config:
    """For `validate`: the data is read as the model's was, wherever the study does not say."""
    if not config.get("validate"):
        return config
    reading = reading_of(open_model(Path(str(config["validate"])).expanduser()))
    values: dict[str, Any] = {
        name.replace("_", "-"): getattr(reading, name)
        for name in [*Layout.model_fields, "task", "window", "stride", "rate"]
        if name != "site_column"
    }
    values["embedder"] = reading.embedders["image"]
    values |= {
        f"{kind}-embedder": reading.embedders[kind]
        for kind in ("text", "audio")
        if kind in reading.embedders
    }
    defaults = {key: field.default for key, field in Settings.keys().items()}
    return config | {
        key: ",".join(value) if isinstance(value, list) else value
        for key, value in values.items()
        if value and config.get(key, defaults[key]) == defaults[key]
    }


def proposal(folder: Path, standing: bool) -> Terms:
    """The terms that `serve` would ask a site to agree to."""
    return configure(_with_model_settings(open_study(folder, {}).config)).run_terms(standing)


def is_light(study: Study) -> bool:
    """Whether the light install can run it: a built-in strategy's heads, on signals and tables."""
    strategy = configure(study.config)
    terms = strategy.run_terms()
    kinds: tuple[Kind, ...] = "signal", "table"
    only_heads = all(architecture(terms.training, kind) == "head" for kind in kinds)
    is_built_in = not is_reference(strategy.settings.strategy)
    needs_extras = terms.noised or strategy.settings.tracker or terms.plan.fusion == "forest"
    if not (is_built_in and only_heads) or terms.recipe or needs_extras:
        return False
    federation = open_federation(strategy.settings)
    sites = (federation.readers[name]() for name in federation.names)
    return all(column.kind in kinds for site in sites for column in site.columns.values())


def out_folder(config: Config, stem: str) -> Path:
    """With no folder set, a new numbered one; or, to resume, the latest."""
    if config["out"] != "auto":
        return Path(str(config["out"]))
    numbers = [path.name.removeprefix(f"{stem}-") for path in Path("runs").glob(f"{stem}-*")]
    latest = max((int(number) for number in numbers if number.isdigit()), default=0)
    return Path("runs") / f"{stem}-{latest if config['resume'] and latest else latest + 1}"


@contextmanager
def data_setting(data: object) -> Iterator[Config]:
    """The setting for a program's `data`: nothing, a path, or a dict of sites."""
    if isinstance(data, Mapping):
        with holding(data):
            yield {"data": HELD}
    elif isinstance(data, str | os.PathLike | None):
        yield config_from({"data": data})
    else:
        raise UserError(
            f"The data cannot be a {type(data).__name__}. Give a path, or a dict of sites, as in"
            " {'site-a': frame, 'site-b': other}."
        )


def config_from(keywords: Mapping[str, Any], prefix: str = "") -> Config:
    """Python's keywords as settings: `min_class_size=5`, `sift={"share": 0.5}`, paths, classes."""
    config: Config = {}
    for name, value in keywords.items():
        owner, dot, option = name.rpartition(".")
        key = prefix + owner + dot + option.replace("_", "-")
        if isinstance(value, Mapping) and key not in Settings.keys():
            config |= config_from(value, f"{name}.")
        elif isinstance(value, type):
            config[key] = reference_to(value)
        elif value is not None:
            config[key] = os.fspath(value) if isinstance(value, os.PathLike) else value
    return config
