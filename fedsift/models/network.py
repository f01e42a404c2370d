"""An encoder that is a torch network. Between calls its weights live outside it, as arrays."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsift.common.records import Array
from fedsift.models.architectures import Joint, classifier
from fedsift.models.designs import ON_EMBEDDINGS, Blueprint, NetworkDesign
from fedsift.models.inputs import Inputs
from fedsift.models.precision import device
from fedsift.models.training import Parts, TrainingJob
from fedsift.values import JOINT


class Network:
    def __init__(self, design: NetworkDesign) -> None:
        self.name = design.name
        self.modalities = list(design.blueprints)
        self.parts = design.parts
        self._design = design
        blueprints = tuple(design.blueprints.values())
        if design.fuses == "inputs":
            shapes = [blueprint.input_shape for blueprint in blueprints]
            stacked = (sum(shape[0] for shape in shapes), *max(shape[1:] for shape in shapes))
            blueprints = (Blueprint(blueprints[0].architecture, stacked),)
        self._arguments = blueprints, design.classes, design.fuses

    def initial(self, rng: np.random.Generator) -> Parts:
        with _seeded(rng):
            return self._weights_of(_construct(*self._arguments))

    @torch.no_grad()
    def logits(self, weights: Parts, inputs: Inputs, rows: Array) -> Array:
        module = self.load(weights).eval()
        images = any(len(shape) == 3 for _, shape in self._design.blueprints.values())
        batches = np.array_split(rows, len(rows) // (32 if images else 256) + 1)
        logits = [self._forward(module, inputs, batch).cpu().numpy() for batch in batches]
        return np.concatenate(logits)

    def train(self, weights: Parts, inputs: Inputs, job: TrainingJob) -> Parts:
        module = self.load(job.anchor or weights)
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        anchors = [parameter.detach().clone() for parameter in parameters] if job.pull else []
        if job.anchor:
            self.load(weights)

        training = job.training
        kind = torch.optim.Adam if training.optimizer == "adam" else torch.optim.SGD
        optimizer = kind(parameters, lr=training.learning_rate, fused=device().type != "mps")
        loss_of = job.loss or self._cross_entropy
        targets, offset = _tensor(job.targets), _tensor(job.offset)
        has_batch_norm = any(True for _ in module.buffers())
        with _seeded(job.rng):
            for _ in range(training.epochs):
                order = job.rng.permutation(len(job.rows))
                # Even batches leave no lone last sample, which BatchNorm cannot take.
                for batch in np.array_split(order, math.ceil(len(order) / training.batch_size)):
                    module.train(len(batch) > 1 or not has_batch_norm)
                    logits = self._forward(module, inputs, job.rows[batch]) + offset
                    loss = loss_of(logits, targets[batch], batch)
                    for parameter, anchor in zip(parameters, anchors, strict=False):
                        loss = loss + job.pull / 2 * (parameter - anchor).square().sum()
                    optimizer.zero_grad()
                    loss.backward()
                    if job.gradient:
                        self._replace_gradient(module, job.gradient)
                    optimizer.step()
        return self._weights_of(module)

    def load(self, weights: Parts) -> nn.Module:
        """The module, with these weights until the next call."""
        module = _reusable(*self._arguments)
        for part, piece in self._pieces(module).items():
            piece.load_state_dict(
                {key: torch.tensor(array) for key, array in weights[part].items()}
            )
        return module

    @staticmethod
    def apply(module: nn.Module, batches: list[Tensor], present: Tensor) -> Tensor:
        """The logits for a batch of each modality."""
        if isinstance(module, Joint):
            return module.forward(batches, present)
        if len(batches) > 1 and batches[0].ndim == 3:
            longest = max(batch.shape[2] for batch in batches)
            batches = [functional.interpolate(batch, longest, mode="linear") for batch in batches]
        return module(torch.cat(batches, 1))

    def _forward(self, module: nn.Module, inputs: Inputs, rows: Array) -> Tensor:
        batches = []
        for modality, blueprint in self._design.blueprints.items():
            if blueprint.architecture in ON_EMBEDDINGS:
                batches.append(_tensor(inputs.features(modality)[rows]))
            else:
                batches.append(_tensor(inputs.raw(modality, rows, self._design.image_size)))
        present = np.stack([inputs.present(name)[rows] for name in self.modalities], axis=1)
        return self.apply(module, batches, _tensor(present))

    def _cross_entropy(self, logits: Tensor, targets: Tensor, _: Array) -> Tensor:
        if self._design.multi_label:
            return functional.binary_cross_entropy_with_logits(logits, targets) * targets.shape[1]
        return functional.cross_entropy(logits, targets)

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

    def _pieces(self, module: nn.Module) -> dict[str, nn.Module]:
        """The module's submodules, by the part that they are shared in."""
        if isinstance(module, Joint):
            return {JOINT: module.last, **dict(zip(self.modalities, module.branches, strict=True))}
        return {self.name: module}

    def _weights_of(self, module: nn.Module) -> Parts:
        return {
            part: {key: tensor.cpu().numpy().copy() for key, tensor in piece.state_dict().items()}
            for part, piece in self._pieces(module).items()
        }


def loss_gradient(
    loss: Callable[[Tensor, Tensor, Array], Tensor], logits: Array, targets: Array
) -> Array:
    """The gradient of a recipe's loss with respect to the logits."""
    tensor = _tensor(logits).requires_grad_()
    value = loss(tensor, _tensor(targets), np.arange(len(logits)))
    (gradient,) = torch.autograd.grad(value, tensor)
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
    """One module for all the sites that a process simulates, since they take turns."""
    return _construct(blueprints, classes, fuses).to(device())


@contextmanager
def _seeded(rng: np.random.Generator) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(int(rng.integers(2**63)))
        yield


def _tensor(array: Array) -> Tensor:
    return torch.as_tensor(array, dtype=torch.float32, device=device())
