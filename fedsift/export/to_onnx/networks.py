"""Torch modules as parts of a graph.

Each is traced for one sample and scanned over the batch, so it need not take a batch of any size.
"""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Mapping
from copy import deepcopy

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from fedsift.common.optional import require
from fedsift.errors import UserError
from fedsift.export.to_onnx.graph import OPSET, Value
from fedsift.models.embedders import check_identity
from fedsift.models.experts import TrainedNetwork
from fedsift.models.model import Model
from fedsift.models.network import Network
from fedsift.models.pretrained import Pretrained
from fedsift.values import Shape


class _Call(nn.Module):
    def __init__(self, module: nn.Module, call: Callable[..., Tensor]) -> None:
        super().__init__()
        self.module, self._call = module, call

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._call(*inputs).flatten(1)


def image_embedder(model: Model, shape: Shape, pixels: Callable[[int], Value]) -> Value:
    """The embeddings in 32 bits, whatever the run's precision. `pixels` gives images at a side."""
    name = model.reading.embedders["image"]
    embedder = Pretrained("image", name, reduce=False, rules=model.reading.rules)
    check_identity(embedder, shape, model.reading)
    loaded = embedder.loaded
    side = loaded.preprocessing["side"]
    mean = np.array(loaded.preprocessing["mean"], "f8").reshape(-1, 1, 1)
    deviation = np.array(loaded.preprocessing["std"], "f8").reshape(-1, 1, 1)
    images = (pixels(side) / 255.0 - mean) / deviation
    module = _Call(loaded.module.cpu(), loaded.forward)
    return _scanned(module, {images: (3, side, side)}, f"The embedder '{name}'")


def encoder(trained: TrainedNetwork, batches: list[Value], present: Value) -> Value:
    """A network's logits, from a batch of each modality that it reads."""
    module = deepcopy(Network(trained.design).load(trained.weights)).cpu()
    call = _Call(module, lambda *given: Network.apply(module, [*given[:-1]], given[-1]))
    blueprints = list(trained.design.blueprints.values())
    shapes = [*(blueprint.input_shape for blueprint in blueprints), (len(batches),)]
    inputs = dict(zip([*batches, present], shapes, strict=True))
    what = f"The encoder of '{trained.design.name}', {blueprints[0].architecture},"
    return _scanned(call, inputs, what)


def _scanned(module: nn.Module, inputs: Mapping[Value, tuple[int, ...]], what: str) -> Value:
    require("onnxscript", "Exporting a network")
    examples = tuple(torch.zeros(1, *shape) for shape in inputs.values())
    try:
        with _quietly(), torch.no_grad():
            program = torch.onnx.export(module.eval(), examples, opset_version=OPSET, verbose=False)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise UserError(f"{what} cannot be exported: {cause}") from None
    assert program
    first, *rest = (value.op("Unsqueeze", [1]) for value in inputs)
    body = onnx.compose.add_prefix_graph(program.model_proto.graph, f"{first.name}/")
    for item in (body, *body.node, *body.input, *body.output, *body.value_info, *body.initializer):
        item.ClearField("metadata_props")  # they name this machine's files
    return first.op("Scan", *rest, body=body, num_scan_inputs=len(inputs)).op("Squeeze", [1])


def _quietly() -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    stack.enter_context(warnings.catch_warnings(action="ignore"))
    stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
    stack.callback(logging.disable, logging.root.manager.disable)
    logging.disable(logging.ERROR)
    return stack
