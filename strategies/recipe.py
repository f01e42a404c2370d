"""A recipe: a method's half at the site. As it stands here, it trains as the plan says."""

from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

from fedsift.common.records import Array, Weights
from fedsift.common.references import resolve
from fedsift.errors import UserError
from fedsift.models.inputs import Inputs
from fedsift.protocol import Enrol, Signatures
from fedsift.values import Plan
from strategies.site import summaries
from strategies.site.learner import Learner
from strategies.site.task import Task
from strategies.site.weighted import WeightedLearner


class Recipe:
    """It has no state of its own. Whatever must outlive a call belongs in `task.memory`."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.options: Any = SimpleNamespace(**plan.options)

    # ---- The three hooks ----

    def train(self, task: Task) -> Weights:
        """The trained weights. Their difference from the group's is the site's update."""
        return task.fit(task.weights, pull=self.plan.proximal)

    def personal(self, task: Task) -> Weights:
        """The weights with which the site predicts. They are never sent."""
        return task.weights

    def private_layers(self, weights: Weights) -> Collection[str]:
        """Which of an encoder's arrays each site keeps for itself. Go by names and shapes only."""
        return ()

    # ---- What the site and the loop build on them ----

    def shared_layers(self, weights: Weights) -> Weights:
        private = set(self.private_layers(weights))
        if unknown := private - set(weights):
            raise UserError(f"private_layers names {min(unknown)!r}, not one of {sorted(weights)}.")
        if private == set(weights):
            raise UserError("private_layers leaves nothing to share. Use upload='never' instead.")
        return {name: array for name, array in weights.items() if name not in private}

    def sign(self, inputs: Inputs, rows: dict[str, Array], room: int) -> Signatures:
        """Summarise each modality in `rows`, from those rows. Sums must fit into `room` bytes."""
        return summaries.sign(inputs, rows, self.plan)

    def learner(self, site: str, inputs: Inputs, unlabelled: Inputs, enrolment: Enrol) -> Learner:
        weighted = self.plan.fusion == "weighted" and len(inputs.samples)
        kind = WeightedLearner if weighted else Learner
        return kind(site, inputs, unlabelled, self.plan, enrolment.head_starts)


def is_installed(reference: str) -> bool:
    """Whether a plan's recipe came with fedsift, so that running it needs no one's consent."""
    return not reference or reference.startswith("strategies.")


def recipe_of(plan: Plan) -> Recipe:
    kind = resolve(plan.recipe) if plan.recipe else Recipe
    if not (isinstance(kind, type) and issubclass(kind, Recipe)):
        raise UserError(f"'{plan.recipe}' is no recipe. Derive it from strategies.BaseRecipe.")
    return kind(plan)
