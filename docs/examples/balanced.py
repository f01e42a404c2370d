"""A strategy with both halves: sites weigh their loss by how rare a class is in the federation."""

from typing import Any

import numpy as np

from strategies import BaseOptions, BaseRecipe, Part, Round, Strategy, Task, Update, setting


class Balanced(Strategy):
    class Options(BaseOptions):
        power: float = setting(0.5, "A class's weight is its count to the minus this power.")

    class Recipe(BaseRecipe):  # runs at each site
        def train(self, task: Task) -> dict[str, Any]:
            counts = task.targets.sum(axis=0)
            task.send({"counts": counts})
            weights = (task.received.get("counts", counts) + 1.0) ** -self.options.power

            def loss(logits: Any, targets: Any, rows: Any) -> Any:
                weighted = targets * logits.new_tensor(weights / weights.mean())
                return -(weighted * logits.log_softmax(1)).sum(1).mean()

            return task.fit(task.weights, loss=loss)

    def average(self, round: Round, part: Part, updates: list[Update]) -> None:  # the coordinator
        super().average(round, part, updates)
        if "counts" not in part.memory:
            part.memory["counts"] = np.sum([u.arrays["counts"] for u in updates], axis=0)
            part.send(0, {"counts": part.memory["counts"]})
