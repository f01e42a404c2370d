"""Finding a strategy by name, and checking every setting before any work starts."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from flwr.serverapp import strategy as flower

import strategies
from fedsift.common.references import is_reference, resolve
from fedsift.config.settings import Settings
from fedsift.errors import UserError, nearest
from fedsift.report.tracker import check_tracker
from strategies import FedAdam, FlowerAggregation, Strategy, WithinGroups
from strategies.flower import from_flower

_EXPORTED = [getattr(strategies, name) for name in strategies.__all__]
_ONLY_PARTS = Strategy, FlowerAggregation, WithinGroups
BUILT_IN = {
    kind.name: kind
    for kind in _EXPORTED
    if isinstance(kind, type) and issubclass(kind, Strategy) and kind not in _ONLY_PARTS
}
"""The strategies that `strategies/__init__.py` exports, by name."""


def find(name: str) -> type[Strategy]:
    if is_reference(name):
        return _as_strategy(name, resolve(name))
    if name not in BUILT_IN:
        raise UserError(
            f"Setting 'strategy' cannot be '{name}'. Did you mean '{nearest(name, BUILT_IN)}'?"
            " Your own is written module:Class."
        )
    return BUILT_IN[name]


def _as_strategy(name: str, kind: object) -> type[Strategy]:
    if isinstance(kind, type) and issubclass(kind, Strategy):
        return kind
    if kind is flower.FedAdam:  # the built-in one is Flower's, and has the same name
        return FedAdam
    if isinstance(kind, type) and issubclass(kind, flower.Strategy):
        return from_flower(kind)
    if name.startswith("flwr.server."):
        raise UserError(f"'{name}' is of Flower's older API. Use flwr.serverapp.strategy's.")
    raise UserError(f"'{name}' is no strategy. Derive it from strategies.Strategy.")


def configure(config: Mapping[str, Any], also: Iterable[str] = ()) -> Strategy:
    """The strategy that `config` names. It may hold options for the built-in ones and `also`."""
    faults: list[str] = []

    @contextmanager
    def collecting() -> Iterator[None]:
        try:
            yield
        except UserError as error:
            faults.append(str(error))

    chosen = str(config.get("strategy", Settings().strategy))
    known = dict(BUILT_IN)
    for name in (*also, chosen):
        with collecting():
            known |= {kind.name: kind for kind in find(name).lineage()}
    with collecting():
        Settings.of(config)
    for name, kind in known.items():
        with collecting():
            kind.Options.under(name, config)
    keys = [f"{name}.{key}" for name, kind in known.items() for key in kind.Options.keys()]
    faults += [
        f"Unknown setting '{key}'. Did you mean '{nearest(key, keys)}'?"
        for key in config
        if "." in key and key.partition(".")[0] not in known
    ]
    if faults:
        raise UserError("\n".join(dict.fromkeys(faults)))
    strategy = find(chosen)(config)
    check_tracker(strategy.settings.tracker)
    strategy.run_terms()
    return strategy
