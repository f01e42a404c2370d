"""A recipe: how a site trains its encoders in the rounds. As it stands here, by plain descent."""

from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

from fedsift.common.records import Weights
from fedsift.common.references import resolve_class
from fedsift.errors import UserError
from fedsift.values import Terms
from strategies.site.task import Task


class Recipe:
    """It has no state of its own. Whatever must outlive a call belongs in `task.memory`."""

    def __init__(self, terms: Terms) -> None:
        self.plan = terms.plan
        self.options: Any = SimpleNamespace(**terms.options)

    # ---- The three hooks ----

    def train(self, task: Task) -> Weights:
        """The trained weights. Their difference from the group's is the site's update."""
        return task.fit(task.weights)

    def personal(self, task: Task) -> Weights:
        """The weights with which the site predicts. They are never sent."""
        return task.weights

    def private_layers(self, weights: Weights) -> Collection[str]:
        """Which of an encoder's arrays each site keeps for itself. Go by names and shapes only."""
        return ()

    # ---- What the site and the coordinator build on them ----

    def overrides(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Recipe, hook)

    def shared_layers(self, weights: Weights) -> Weights:
        private = set(self.private_layers(weights))
        if unknown := private - set(weights):
            raise UserError(f"private_layers names {min(unknown)!r}, not one of {sorted(weights)}.")
        if private == set(weights):
            raise UserError("private_layers leaves nothing to share. Use upload='never' instead.")
        return {name: array for name, array in weights.items() if name not in private}


def recipe_of(terms: Terms) -> Recipe:
    return resolve_class(terms.recipe, Recipe)(terms) if terms.recipe else Recipe(terms)


def own_code(terms: Terms) -> list[str]:
    """The classes that the terms have a site run, and that did not come with fedsift."""
    references = [terms.method, terms.recipe, *terms.statistics]
    return [name for name in references if name and not name.startswith("strategies.")]
