"""From the `data` setting to each site's samples, split and ready to train on."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from fedsift import limits
from fedsift.common.seeds import generator
from fedsift.common.words import is_named
from fedsift.config.settings import Layout, Settings, listed
from fedsift.data import checks, publishers
from fedsift.data.checks import between_sites, false_scores, outcomes
from fedsift.data.formats.names import entries, normal
from fedsift.data.planning.layouts import site_entries
from fedsift.data.publishers.watch import read_watch
from fedsift.data.reading.held import read_held
from fedsift.data.reading.outcomes import with_outcomes
from fedsift.data.reading.sites import read_site, sites_by_column
from fedsift.data.samples import Problem, Samples
from fedsift.data.splits import dirichlet_sites, hold_out, thin
from fedsift.errors import UserError, nearest
from fedsift.schema import agreement
from fedsift.values import RULES, Reading
from fedsift.values.reading import USUAL_FALSE_ALARMS

_DATA_SETTINGS = {
    *("data", "seed", "sites", "window", "stride", "rate", "dirichlet", *Layout.model_fields),
    *("labels_per_class", "classes_per_site", "missing_modalities"),
    *("keep_unlabelled", "unlabelled_sites", "epsilon", "task", "false_alarms", "validated"),
}
HELD = "(from a program)"
"""The `data` setting for the sites that `holding` was given."""
_held: dict[str, Any] = {}


def reading_of(settings: Settings, rules: int = RULES) -> Reading:
    """The settings by which every site reads and embeds its data."""
    return Reading(
        seed=settings.seed,
        window=settings.window,
        stride=settings.window // 2 if settings.stride == "auto" else settings.stride,
        rate=0 if settings.rate == "auto" else settings.rate,
        rules=rules,
        **settings.layout(),
        embedders={
            "image": settings.embedder,
            "text": settings.text_embedder,
            "audio": settings.audio_embedder,
        },
        precision=settings.precision if settings.epsilon == "none" else "float32",
        stable=settings.epsilon != "none",
        min_class_size=settings.min_class_size,
        task="" if settings.task == "classification" else settings.task,
        false_alarms=0 if settings.false_alarms == USUAL_FALSE_ALARMS else settings.false_alarms,
    )


def site_name(path: Path) -> str:
    path = path.absolute()
    return normal(path.stem if path.is_file() else path.name)


def prepare(
    samples: Samples, name: str, seed: int, stable: bool = False, rules: int = RULES
) -> Samples:
    """Leave out empty modalities, and hold out test samples."""
    empty = sum(not column.present.any() for column in samples.columns.values())
    if 0 < empty < len(samples.columns):
        samples = samples.take(range(len(samples)))
    if rules >= 2 and samples.only_text_and_tables and not stable:
        name = ""  # a table that is there twice is then split alike, and can be told
    return hold_out(samples, generator(seed, name, "split"), stable, rules)


@dataclass
class Federation:
    """Simulated sites by name. Each is read and checked once, when first asked for."""

    settings: Settings
    readers: Mapping[str, Callable[[], Samples]]
    notes: list[Problem] = field(default_factory=list)
    rules: int = RULES
    about: str = ""
    """What a site is, where the user's own files make the sites."""
    _samples: dict[str, Samples] = field(default_factory=dict)
    _problems: dict[str, list[Problem]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.names = sorted(self.readers)
        for pattern in listed(self.settings.unlabelled_sites):
            if not any(is_named(name, [pattern]) for name in self.names):
                raise UserError(
                    f"Setting 'unlabelled-sites' names '{pattern}', which is no site."
                    f" Did you mean '{nearest(pattern, self.names)}'?"
                )

    def samples(self, name: str) -> Samples:
        """A site's samples, split and thinned."""
        if name not in self._samples:
            seed = self.settings.seed
            stable = self.settings.epsilon != "none"
            prepared = prepare(self.readers[name](), name, seed, stable, self.rules)
            self._samples[name] = thin(prepared, name, self.settings, generator(seed, name, "thin"))
        return self._samples[name]

    def problems(self, name: str) -> list[Problem]:
        if name not in self._problems:
            try:
                self._problems[name] = checks.inspect(
                    self.samples(name), listed(self.settings.accept)
                )
            except (UserError, OSError) as error:
                self._problems[name] = [Problem("", str(error))]
        return self._problems[name]

    def check(self) -> tuple[dict[str, Samples], list[Problem]]:
        """The sites that could be read, and every problem within and between sites."""
        problems = self.notes + [problem for name in self.names for problem in self.problems(name)]
        sites = {name: self._samples[name] for name in self.names if name in self._samples}
        shapes = {
            name: site.shapes()
            for name, site in sites.items()
            if sum(len(column.channels) for column in site.columns.values()) <= limits.CHANNELS
        }
        classes = {name: site.classes for name, site in sites.items()}
        problems += [Problem("", cause) for cause in agreement.conflicts(shapes, classes)]
        all_read = len(sites) == len(self.names)
        can_train = self.settings.validated or any(len(site.train_rows) for site in sites.values())
        if all_read and len(sites) > 1 and not can_train:
            problems.append(Problem(self.settings.data, checks.NO_LABELS))
        if not any(problem.fatal for problem in problems):
            problems += between_sites.doubts(sites)
            problems += outcomes.between(sites, listed(self.settings.accept))
            problems += false_scores.between(sites, self.settings, is_dealt=not self.about)
        return sites, list(dict.fromkeys(problems))


def open_federation(settings: Settings, rules: int = RULES) -> Federation:
    """Open the data. Callers whose settings read it alike share one cached `Federation`."""
    relevant = settings.model_dump(include=_DATA_SETTINGS)
    relevant["epsilon"] = "none" if settings.epsilon == "none" else 1  # its size does not matter
    return _open(Settings(**relevant), rules)


def forget() -> None:
    """Drop the cached federations, so that the files are read again."""
    _open.cache_clear()


@contextmanager
def holding(sites: Mapping[Any, Any]) -> Iterator[None]:
    """Within this, the data `HELD` are these sites. Nothing of them is written to a file."""
    _check_site_count("The data", len(sites))
    names = {normal(str(name)): data for name, data in sites.items()}
    _check_names([normal(str(name)) for name in sites])
    if not names:
        raise UserError("The data has no sites. Give a data frame or a dict of arrays for each.")
    _held.update(names)
    try:
        yield
    finally:
        _held.clear()
        forget()


@lru_cache(maxsize=2)  # a resumed run may read by earlier rules
def _open(settings: Settings, rules: int) -> Federation:
    return replace(_read(settings, reading_of(settings, rules)), rules=rules)


def _read(settings: Settings, reading: Reading) -> Federation:
    if not settings.data:
        raise UserError("No data is set. Give --data PATH, or set 'data' in the study.")
    if settings.data == HELD:
        readers = {name: partial(read_held, name, data, reading) for name, data in _held.items()}
        return Federation(settings, readers, about="each entry of the data")
    if settings.data == "watch":
        return _published(settings, read_watch(reading), reading)
    root = Path(settings.data).expanduser()
    if not root.exists():
        raise UserError(
            f"{root} does not exist. Give a folder with one entry per site, or 'watch'."
        )
    if published := publishers.recognise(root):
        sites = published.read(reading)
        if isinstance(sites, Samples):
            sites = _split(sites, settings, reading, published.sites)
        return _published(settings, sites, reading)
    if paths := _by_name(root, site_entries(root, reading)):
        return _from_entries(settings, root, paths, reading)
    if reading.site_column:
        parts, notes = sites_by_column(root, reading)
        _check_site_count(str(root), len(parts))
        _check_names(parts)
        return Federation(settings, parts, notes, about=f"each value of '{settings.site_column}'")
    if settings.sites in ("auto", 1) and settings.dirichlet == "auto":
        return Federation(
            settings, {site_name(root): partial(read_site, root, reading)}, about=f"all of {root}"
        )
    pooled = read_site(root, reading)
    checks.refuse(checks.inspect(pooled, reading.accept))
    return _in_memory(settings, _split(pooled, settings, reading, default_sites=20))


def _split(
    pooled: Samples, settings: Settings, reading: Reading, default_sites: int
) -> dict[str, Samples]:
    """Deal pooled samples out to simulated sites."""
    sites = default_sites if settings.sites == "auto" else settings.sites
    alpha = 0.1 if settings.dirichlet == "auto" else settings.dirichlet
    if pooled.spans is not None:  # windows overlap, so the cut in time comes before the deal
        pooled = prepare(pooled, "", settings.seed)
    elif reading.rules >= 2 and pooled.only_text_and_tables:
        pooled = pooled.take(pooled.in_content_order(np.arange(len(pooled))), keep_empty=True)
    return dirichlet_sites(pooled, sites, alpha, generator(settings.seed, "sites"))


def _published(settings: Settings, sites: dict[str, Samples], reading: Reading) -> Federation:
    return _in_memory(settings, {name: with_outcomes(sites[name], reading) for name in sites})


def _in_memory(settings: Settings, sites: dict[str, Samples]) -> Federation:
    return Federation(settings, {name: partial(replace, site) for name, site in sites.items()})


def site_paths(settings: Settings) -> dict[str, Path]:
    """Each site's entry in a folder of sites."""
    root = Path(settings.data).expanduser()
    if not (settings.data and (sites := site_entries(root, reading_of(settings)))):
        raise UserError(f"'{settings.data}' is not a folder with one entry per site. Set 'data'.")
    return _by_name(root, sites)


def _by_name(root: Path, sites: list[Path]) -> dict[str, Path]:
    _check_site_count(str(root), len(sites))
    paths: dict[str, Path] = {}
    for path in sites:
        name = site_name(path)
        if name in paths or len(name) > limits.NAME_LENGTH:
            raise UserError(f"{path}: the site's name is taken or is too long. Rename it.")
        paths[name] = path
    return paths


def _check_names(names: Collection[str]) -> None:
    if len(set(names)) < len(names) or not all(
        0 < len(name) <= limits.NAME_LENGTH for name in names
    ):
        raise UserError(f"Each site needs a name of its own, of 1 to {limits.NAME_LENGTH} letters.")


def _check_site_count(source: str, count: int) -> None:
    if count > limits.SITES:
        raise UserError(f"{source} has {count} sites; the limit is {limits.SITES}.")


def _from_entries(
    settings: Settings, root: Path, paths: dict[str, Path], reading: Reading
) -> Federation:
    readers = {name: partial(read_site, path, reading) for name, path in paths.items()}
    strays = sorted(set(entries(root, reading.ignore)) - set(paths.values()))
    cause = "it is not kept as the sites beside it are, so it is no site and is left out."
    notes = [Problem(str(path), cause, fatal=False) for path in strays]
    return Federation(settings, readers, notes, about=f"each entry of {root}")
