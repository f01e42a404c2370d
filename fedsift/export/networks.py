"""Torch modules as parts of a graph. Each is traced for one sample, and scanned over the batch,
so that a module need not be written for a batch of any size."""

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
from fedsift.export.graph import OPSET, Value
from fedsift.models.embedders import check_identity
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
    """In 32 bits, whatever the run's precision was. `pixels` gives the images at a side."""
    name = model.reading.embedders["image"]
    embedder = Pretrained("image", name, reduce=False, rules=model.reading.rules)
    check_identity(embedder, shape, model.reading)
    loaded = embedder.loaded
    side = loaded.preprocessing["side"]
    mean, std = (np.reshape(loaded.preprocessing[k], (-1, 1, 1)) * 1.0 for k in ("mean", "std"))
    images = (pixels(side) / 255.0 - mean) / std
    module = _Call(loaded.module.cpu(), loaded.forward)
    return _scanned(module, {images: (3, side, side)}, f"The embedder '{name}'")


def encoder(network: Network, model: Model, batches: list[Value], present: Value) -> Value:
    module = deepcopy(network.load(model.weights)).cpu()
    call = _Call(module, lambda *each: network.apply(module, [*each[:-1]], each[-1]))
    shapes = [*(shape for _, shape in network.blueprints), (len(batches),)]
    inputs = dict(zip([*batches, present], shapes, strict=True))
    return _scanned(call, inputs, f"The encoder of '{network.name}', {network.blueprints[0][0]},")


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
    first, *rest = (each.op("Unsqueeze", [1]) for each in inputs)
    body = onnx.compose.add_prefix_graph(program.model_proto.graph, f"{first.name}/")
    for each in (body, *body.node, *body.input, *body.output, *body.value_info, *body.initializer):
        each.ClearField("metadata_props")  # they name this machine's files
    return first.op("Scan", *rest, body=body, num_scan_inputs=len(inputs)).op("Squeeze", [1])


def _quietly() -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    stack.enter_context(warnings.catch_warnings(action="ignore"))
    stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
    stack.callback(logging.disable, logging.root.manager.disable)
    logging.disable(logging.ERROR)
    return stack
