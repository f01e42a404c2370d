"""Who a site is, and where its data and its store are."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from flwr.app import Context

from fedsift.common.files import folder_name
from fedsift.config.policy import Policy
from fedsift.config.settings import Settings
from fedsift.data import checks
from fedsift.data.federation import open_federation, prepare, site_name
from fedsift.data.reading.sites import read_site
from fedsift.data.samples import Problem, Samples
from fedsift.errors import UserError
from fedsift.values import Reading

_PLACEMENT = ("data", "name", "store", "keys", "partition-id", "num-partitions")


@dataclass(frozen=True)
class Home:
    name: str
    store: Path
    policy: Policy
    read: Callable[[Reading], Samples]
    inspect: Callable[[Samples, Reading], list[Problem]]
    simulated_sites: int = 0
    """How many sites its simulation has. Zero at a deployed site."""
    keys: Path | None = None
    """The site's bundle."""
    tells_owner: bool = True
    """Whether it logs, in words, what it sends."""


def home_of(context: Context) -> Home:
    """A node whose own config names `data` is deployed, and takes no path from the coordinator."""
    node = context.node_config
    if "data" in node:
        return deployed_home(node)
    if "partition-id" not in node:
        raise UserError("""A SuperNode has no data. Start it with --node-config 'data="PATH"'.""")

    settings = _settings(tuple(context.run_config.items()))
    federation = open_federation(settings)
    count, index = len(federation.names), int(node["partition-id"])
    if node.get("num-partitions", count) != count or index >= count:
        raise UserError(
            f"The data has {count} sites, but there are {node.get('num-partitions')} nodes."
            f' Run with --federation-config "num-supernodes={count}".'
        )
    name = federation.names[index]
    return Home(
        name=name,
        store=Path(settings.out_folder(context.run_id)) / "sites" / folder_name(name),
        policy=Policy.parse({"allow-code": True, "min-class-size": 1} | _owners(node)),
        read=lambda reading: open_federation(settings, reading.rules).samples(name),
        inspect=lambda _, reading: open_federation(settings, reading.rules).problems(name),
        simulated_sites=count,
        tells_owner=False,
    )


def deployed_home(node: Mapping[str, object]) -> Home:
    path = Path(str(node["data"])).expanduser()
    name = str(node.get("name", site_name(path)))
    usual = Path.home() / ".local/share/fedsift" / folder_name(name)
    return Home(
        name=name,
        store=Path(str(node.get("store", usual))).expanduser(),
        policy=Policy.parse(_owners(node)),
        read=lambda reading: prepare(
            read_site(path, reading), name, reading.seed, reading.stable, reading.rules
        ),
        inspect=lambda samples, reading: checks.inspect(samples, reading.accept),
        keys=Path(str(node["keys"])) if "keys" in node else None,
    )


def _owners(node: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in node.items() if key not in _PLACEMENT}


@lru_cache(maxsize=1)
def _settings(config: tuple[tuple[str, object], ...]) -> Settings:
    return Settings.of(dict(config))
