"""Flower's own rules for aggregation, such as FedMedian or FedYogi, as the `average` hook."""

import inspect
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.app.exception import AppExitException
from flwr.app.message import make_message
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower
from pydantic import create_model

from fedsift.common.records import Weights, storable
from fedsift.common.seeds import generator
from fedsift.common.words import counted
from fedsift.config import settings
from fedsift.errors import UserError
from strategies.base import Strategy
from strategies.hooks import Round, Update
from strategies.maths.averaging import is_learned, weighted_mean
from strategies.parts import Part

log = logging.getLogger("fedsift")


class Trained(NamedTuple):
    site: str
    weights: Weights
    samples: int


_UNFIT: dict[type, str] = {
    flower.FedProx: "leaves its penalty to the sites' own code. Use the built-in fedprox",
    flower.QFedAvg: "takes a site's update for one step of plain descent, which it is not here",
    flower.FedXgbBagging: "joins XGBoost's trees, and sites here train weights",
    flower.FedXgbCyclic: "passes XGBoost's trees around, and sites here train weights",
}
_WEIGHTS = "current_arrays"
"""Where Flower's optimisers keep the weights that they move."""
_NO_OPTIONS = {*inspect.signature(flower.FedAvg).parameters, "eta_l"}
"""These choose nodes, name records or describe the sites' optimiser. The study decides all that."""


class FlowerAggregation(Strategy):
    """Each group's encoder of each modality has a Flower strategy of its own."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        try:
            strategy = self.flower_strategy()
        except (TypeError, ValueError) as error:
            raise UserError(f"Flower refuses the options of '{self.name}': {error}") from None
        try:
            storable(_state_of(strategy))
        except ValueError as error:
            raise UserError(f"'{self.name}' could not go on after a restart: {error}.") from None

    def flower_strategy(self) -> flower.FedAvg:
        """A new one. Whatever numbers and arrays it keeps between rounds go into the checkpoint."""
        return flower.FedAvg()

    def check(self, sites: dict[str, list[str]], complete: bool) -> None:
        """Try it on made-up weights of these sites, of which the last is far from the others."""
        super().check(sites, complete)
        values = [*range(len(sites) - 1), 1000 * len(sites)]
        trained = [
            Trained(site, {"weight": np.array([value], "f8")}, 1)
            for site, value in zip(sites, values, strict=True)
        ]
        try:
            result = self._aggregate(1, {"weight": np.zeros(1)}, trained, {})
        except (AttributeError, LookupError, ValueError, AppExitException) as error:
            raise UserError(
                f"'{self.name}' fails on the sites' weights and samples, which are all that reach"
                f" it here: {error!r}. Check its options."
            ) from None
        if not complete:
            return
        strategy, count = self.flower_strategy(), counted(len(sites), "site")
        faulty = getattr(strategy, "num_malicious_nodes", 0)
        if result is None or (faulty and not 0 < 2 * faulty + 3 <= len(sites)):
            raise UserError(f"'{self.name}', as it is set, cannot work with {count}.")
        is_robust = type(strategy) is not flower.FedAvg and not _is_optimiser(strategy)
        if is_robust and np.allclose(result["weight"], np.mean(values)):
            log.warning("Note: '%s', as it is set, takes the plain mean of %s.", self.name, count)

    def move_group(self, round: Round, part: Part, group: int, updates: list[Update]) -> None:
        weights = part.weights(group)
        trained = [
            Trained(update.site, _plus(weights, update.difference()), update.samples)
            for update in updates
        ]
        learned = [name for name in weights if is_learned(name)]
        statistics = [name for name in weights if not is_learned(name)]

        memory = part.memory.setdefault("flower", {}).setdefault(group, {})
        result = self._aggregate(round.number, *_only(learned, weights, trained), memory)
        if result is None:  # too few have answered, and Flower has said so
            return
        if statistics:
            result |= self._aggregate_statistics(*_only(statistics, weights, trained))
        part.move(group, {name: result[name] - weights[name] for name in weights})

    def _aggregate_statistics(self, weights: Weights, trained: list[Trained]) -> Weights:
        """BatchNorm's, apart from the rest. An optimiser's step could make a variance negative."""
        if _is_optimiser(self.flower_strategy()):
            return weighted_mean((site.weights, site.samples) for site in trained)
        return self._aggregate(1, weights, trained, {}) or weights

    def _aggregate(
        self, round: int, weights: Weights, trained: list[Trained], memory: dict[str, Any]
    ) -> Weights | None:
        strategy = self.flower_strategy()
        vars(strategy).update(memory)
        strategy.fraction_train = 0.0  # so it notes the weights, and asks the grid for no nodes

        for_sites = ConfigRecord()
        with _without_progress_lines():
            strategy.configure_train(round, _record(weights), for_sites, cast(Grid, None))
            arrays, _ = strategy.aggregate_train(round, [_reply(strategy, t) for t in trained])
        if for_sites:
            raise UserError(f"'{self.name}' tells sites '{min(for_sites)}'. That takes a Recipe.")
        memory |= _state_of(strategy)
        return {name: array.numpy() for name, array in arrays.items()} if arrays else None


@cache
def from_flower(kind: type[flower.Strategy]) -> type[Strategy]:
    """A strategy that has the class's name, and its arguments as options."""
    if reason := _why_unfit(kind):
        raise UserError(f"Flower's {kind.__name__} cannot run here: it {reason}.")
    fields: dict[str, Any] = {}
    for name, parameter in inspect.signature(kind).parameters.items():
        if name not in _NO_OPTIONS and isinstance(parameter.default, int | float | str):
            value_type = (
                float if parameter.annotation in (float, "float") else type(parameter.default)
            )
            about = f"Flower's {kind.__name__}({name}=...)."
            fields[name] = value_type, settings.setting(parameter.default, about)

    class Adapted(FlowerAggregation):
        name = kind.__name__.lower()
        Options: ClassVar = create_model("Options", __base__=settings.Options, **fields)

        def flower_strategy(self) -> flower.FedAvg:
            return cast(flower.FedAvg, kind(**self.options.model_dump()))

    return Adapted


def _why_unfit(kind: type[flower.Strategy]) -> str:
    if kind.__name__.startswith("DifferentialPrivacy"):
        return "wraps another strategy to clip and noise one model. Use sift with epsilon"
    if not issubclass(kind, flower.FedAvg):
        return "sends messages of its own. Only those that derive from its FedAvg just aggregate"
    return next((reason for unfit, reason in _UNFIT.items() if issubclass(kind, unfit)), "")


def _plus(weights: Weights, difference: Weights) -> Weights:
    return {name: np.add(array, difference[name], dtype="f8") for name, array in weights.items()}


def _is_optimiser(strategy: flower.FedAvg) -> bool:
    return hasattr(strategy, _WEIGHTS)


def _state_of(strategy: flower.FedAvg) -> dict[str, Any]:
    """What it must remember. The weights are left out, since they are given in every round."""
    attributes = vars(strategy).items()
    return {name: value for name, value in attributes if name != _WEIGHTS and not callable(value)}


def _only(
    names: list[str], weights: Weights, trained: list[Trained]
) -> tuple[Weights, list[Trained]]:
    def pick(arrays: Weights) -> Weights:
        return {name: arrays[name] for name in names}

    return pick(weights), [site._replace(weights=pick(site.weights)) for site in trained]


def _record(weights: Weights) -> ArrayRecord:
    return ArrayRecord({name: Array(np.asarray(array, "f8")) for name, array in weights.items()})


def _reply(strategy: flower.FedAvg, trained: Trained) -> Message:
    metrics = MetricRecord({strategy.weighted_by_key: trained.samples})
    content = RecordDict({strategy.arrayrecord_key: _record(trained.weights), "metrics": metrics})
    node = int(generator(0, "node", trained.site).integers(2**63))  # the same in every round
    return make_message(Metadata(0, "", node, 0, "", "", 0.0, 1.0, "train"), content)


@contextmanager
def _without_progress_lines() -> Iterator[None]:
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)
