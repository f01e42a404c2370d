"""One set of options and one recipe, for a strategy that derives from several others."""

import inspect
import types
from collections.abc import Callable, Iterable
from itertools import combinations
from typing import TypeVar

from fedsift.config.settings import Options
from fedsift.errors import UserError
from strategies.recipe import Recipe

T = TypeVar("T")

_RECIPE_HOOKS = {"train", "personal", "private_layers"}


def joined_options(strategy: type, parts: list[type[Options]]) -> type:
    """A class with the strategy's own options, if it has any, and every part's.

    Raises UserError if two use one name with different defaults, and so for different things.
    """
    parents = _most_derived([vars(strategy).get("Options", Options), *parts])
    for first, second in combinations(parents, 2):
        for name in sorted(_defined_twice(first, second, inspect.get_annotations)):
            if first.model_fields[name].default != second.model_fields[name].default:
                raise UserError(
                    f"{strategy.__name__} has two options named '{name}', in {first.__qualname__}"
                    f" and in {second.__qualname__}. Rename one, or leave one part out."
                )
    return _derived(strategy, "Options", parents)


def joined_recipe(strategy: type, parts: Iterable[type[Recipe]]) -> type:
    """A class with every part's hooks. Raises UserError if two parts have the same hook."""
    parents = _most_derived(parts)
    for first, second in combinations(parents, 2):
        if hooks := _defined_twice(first, second, vars) & _RECIPE_HOOKS:
            raise UserError(
                f"{strategy.__name__} has two `{min(hooks)}` hooks, in {first.__qualname__} and in"
                f" {second.__qualname__}. Give it a Recipe of its own that combines them."
            )
    return _derived(strategy, "Recipe", parents)


def _most_derived(parts: Iterable[type[T]]) -> list[type[T]]:
    """The parts, in order, without those that another derives from."""
    distinct = list(dict.fromkeys(parts))
    return [part for part in distinct if not any(part in other.__mro__[1:] for other in distinct)]


def _defined_twice(first: type, second: type, names: Callable[[type], Iterable[str]]) -> set[str]:
    """The names that both classes define, other than through an ancestor that they share."""
    shared = set(first.__mro__) & set(second.__mro__)

    def names_of(kind: type) -> set[str]:
        return {name for ancestor in set(kind.__mro__) - shared for name in names(ancestor)}

    return names_of(first) & names_of(second)


def _derived(strategy: type, name: str, parents: list[type[T]]) -> type:
    """The only parent, or else a class of them all that a site can import as `strategy.name`."""
    if len(parents) == 1:
        return parents[0]
    place = {"__module__": strategy.__module__, "__qualname__": f"{strategy.__qualname__}.{name}"}
    return types.new_class(name, tuple(parents), exec_body=lambda body: body.update(place))
