"""An encoder that is a torch network. Between calls its weights live outside it, as arrays."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsift.common.records import Array
from fedsift.models.architectures import Joint, classifier
from fedsift.models.encoders import ON_EMBEDDINGS, Lesson, Parts, architecture, parts_of, stacks
from fedsift.models.inputs import Inputs
from fedsift.models.precision import device
from fedsift.values import JOINT, Plan, Schema

Blueprint = tuple[str, tuple[int, ...]]
"""An architecture's name and the shape of its input."""


class Network:
    def __init__(self, plan: Plan, schema: Schema, name: str) -> None:
        self.name, self._plan, self._schema = name, plan, schema
        self.modalities = list(schema.modalities) if name == JOINT else [name]
        self.parts = parts_of(plan, schema, []) if name == JOINT else [name]
        self._fuses = plan.joint if name == JOINT else None
        mixed = self._fuses == "inputs" and not stacks(plan, schema)
        self.blueprints = [self._blueprint(modality, mixed) for modality in self.modalities]
        blueprints = self.blueprints
        if self._fuses == "inputs":
            shapes = [shape for _, shape in blueprints]
            stacked = (sum(shape[0] for shape in shapes), *max(shape[1:] for shape in shapes))
            blueprints = [(blueprints[0][0], stacked)]
        self._design = (tuple(blueprints), len(schema.classes), self._fuses)

    def initial(self, rng: np.random.Generator) -> Parts:
        with _seeded(rng):
            return self._read(_construct(*self._design))

    @torch.no_grad()
    def logits(self, weights: Parts, inputs: Inputs, rows: Array) -> Array:
        module = self.load(weights).eval()
        images = any(len(shape) == 3 for _, shape in self.blueprints)
        batches = np.array_split(rows, len(rows) // (32 if images else 256) + 1)
        logits = [self._forward(module, inputs, batch).cpu().numpy() for batch in batches]
        return np.concatenate(logits)

    def train(self, weights: Parts, inputs: Inputs, lesson: Lesson) -> Parts:
        plan, module = self._plan, self.load(lesson.anchor or weights)
        parameters = [p for p in module.parameters() if p.requires_grad]
        anchors = [p.detach().clone() for p in parameters] if lesson.pull else []
        if lesson.anchor:
            self.load(weights)
        optimizer = (torch.optim.Adam if plan.optimizer == "adam" else torch.optim.SGD)(
            parameters, lr=plan.learning_rate, fused=device().type != "mps"
        )
        targets, offset = _tensor(lesson.targets), _tensor(lesson.offset)
        with _seeded(lesson.rng):
            for _ in range(plan.epochs):
                order = lesson.rng.permutation(len(lesson.rows))
                # Even batches leave no lone last sample, which BatchNorm cannot take.
                for batch in np.array_split(order, -(-len(order) // plan.batch_size)):
                    module.train(len(batch) > 1 or not any(True for _ in module.buffers()))
                    logits = self._forward(module, inputs, lesson.rows[batch]) + offset
                    loss = (lesson.loss or self._cross_entropy)(logits, targets[batch], batch)
                    for parameter, anchor in zip(parameters, anchors, strict=False):
                        loss = loss + lesson.pull / 2 * (parameter - anchor).square().sum()
                    optimizer.zero_grad()
                    loss.backward()
                    if lesson.gradient:
                        self._replace_gradient(module, lesson.gradient)
                    optimizer.step()
        return self._read(module)

    def _cross_entropy(self, logits: Tensor, targets: Tensor, _: Array) -> Tensor:
        if self._schema.labelling.exclusive:
            return functional.cross_entropy(logits, targets)
        return functional.binary_cross_entropy_with_logits(logits, targets) * targets.shape[1]

    def _replace_gradient(self, module: nn.Module, change: Callable[[Parts, Parts], Parts]) -> None:
        weights: Parts = {part: {} for part in self.parts}
        gradient: Parts = {part: {} for part in self.parts}
        moving = []
        for part, piece in self._pieces(module).items():
            for key, parameter in piece.named_parameters():
                if parameter.grad is not None:
                    weights[part][key] = parameter.detach().cpu().numpy().copy()
                    gradient[part][key] = parameter.grad.cpu().numpy().copy()
                    moving.append((part, key, parameter.grad))
        changed = change(weights, gradient)
        for part, key, tensor in moving:
            tensor.copy_(torch.tensor(changed[part][key]))

    def _blueprint(self, modality: str, embedded: bool) -> Blueprint:
        shape, side = self._schema.modalities[modality], self._plan.image_size
        name = "mlp" if embedded else architecture(self._plan, shape.kind)
        if name in ON_EMBEDDINGS or shape.kind not in ("signal", "image"):
            return name, (shape.size,)
        if shape.kind == "image":
            return name, (3, side, side)
        return name, (len(shape.channels), shape.length)

    def _forward(self, module: nn.Module, inputs: Inputs, rows: Array) -> Tensor:
        side = self._plan.image_size
        batches = [
            _tensor(
                inputs.features(m)[rows] if name in ON_EMBEDDINGS else inputs.raw(m, rows, side)
            )
            for m, (name, _) in zip(self.modalities, self.blueprints, strict=True)
        ]
        present = np.stack([inputs.present(m)[rows] for m in self.modalities], axis=1)
        return self.apply(module, batches, _tensor(present))

    @staticmethod
    def apply(module: nn.Module, batches: list[Tensor], present: Tensor) -> Tensor:
        if isinstance(module, Joint):
            return module.forward(batches, present)
        if len(batches) > 1 and batches[0].ndim == 3:
            longest = max(batch.shape[2] for batch in batches)
            batches = [functional.interpolate(batch, longest, mode="linear") for batch in batches]
        return module(torch.cat(batches, 1))

    def _pieces(self, module: nn.Module) -> dict[str, nn.Module]:
        if isinstance(module, Joint):
            return {JOINT: module.last, **dict(zip(self.modalities, module.branches, strict=True))}
        return {self.name: module}

    def load(self, weights: Parts) -> nn.Module:
        module = _reusable(*self._design)
        for part, piece in self._pieces(module).items():
            piece.load_state_dict({key: torch.tensor(a) for key, a in weights[part].items()})
        return module

    def _read(self, module: nn.Module) -> Parts:
        return {
            part: {key: tensor.cpu().numpy().copy() for key, tensor in piece.state_dict().items()}
            for part, piece in self._pieces(module).items()
        }


def loss_gradient(
    loss: Callable[[Tensor, Tensor, Array], Tensor], logits: Array, targets: Array
) -> Array:
    """The gradient of a recipe's loss with respect to the logits."""
    tensor = _tensor(logits).requires_grad_()
    (gradient,) = torch.autograd.grad(
        loss(tensor, _tensor(targets), np.arange(len(logits))), tensor
    )
    return gradient.cpu().numpy()


@torch.no_grad()
def untrained_features(batches: Iterable[Array], rng: np.random.Generator) -> Array:
    """What a ResNet-9 with random weights makes of batches of images."""
    with _seeded(rng):
        body = classifier("resnet9", (3,), 1).body.eval().to(device())
    return np.concatenate([body(_tensor(batch)).cpu().numpy() for batch in batches])


def _construct(blueprints: tuple[Blueprint, ...], classes: int, fuses: str | None) -> nn.Module:
    branches = [classifier(name, shape, classes) for name, shape in blueprints]
    if fuses in (None, "inputs"):
        return branches[0]
    return Joint(branches, classes, decisions=fuses == "decisions")


@lru_cache(maxsize=16)
def _reusable(blueprints: tuple[Blueprint, ...], classes: int, fuses: str | None) -> nn.Module:
    """One module serves all the sites that a process simulates, since they take turns."""
    return _construct(blueprints, classes, fuses).to(device())


@contextmanager
def _seeded(rng: np.random.Generator) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(int(rng.integers(2**63)))
        yield


def _tensor(array: Array) -> Tensor:
    return torch.as_tensor(array, dtype=torch.float32, device=device())
