"""An ONNX graph that is written like arithmetic: `graph.op("Relu", x @ weights + bias)`."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from fedsift.common.records import Array

OPSET, ML_OPSET, IR_VERSION = 18, 3, 8
FLOAT, INT = TensorProto.FLOAT, TensorProto.INT64


@dataclass(frozen=True, eq=False)
class Value:
    graph: "Graph"
    name: str

    def op(self, kind: str, *more: Any, **attributes: Any) -> "Value":
        return self.graph.op(kind, self, *more, **attributes)

    def __add__(self, other: Any) -> "Value":
        return self.op("Add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.op("Sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self.op("Mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.op("Div", other)

    def __matmul__(self, other: Any) -> "Value":
        return self.op("MatMul", other)

    def __gt__(self, other: Any) -> "Value":
        return self.op("Greater", other)

    def to(self, kind: int) -> "Value":
        return self.op("Cast", to=kind)

    def columns(self, chosen: Any) -> "Value":
        return self.op("Gather", np.asarray(chosen, "i8"), axis=1)

    def reduced(self, how: str, axis: int = 1, keep: bool = True) -> "Value":
        return self.op(f"Reduce{how}", [axis], keepdims=int(keep))


class Graph:
    """Equal constants are stored once, and equal operations are done once."""

    def __init__(self) -> None:
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._nodes: dict[bytes, onnx.NodeProto] = {}
        self._constants: dict[str, onnx.TensorProto] = {}

    def input(self, name: str, shape: list[int | str]) -> Value:
        self._inputs.append(helper.make_tensor_value_info(name, FLOAT, shape))
        return Value(self, name)

    def output(self, name: str, value: Value, kind: int, shape: list[int | str]) -> None:
        self._nodes[name.encode()] = helper.make_node("Identity", [value.name], [name])
        self._outputs.append(helper.make_tensor_value_info(name, kind, shape))

    def op(self, kind: str, *inputs: Any, domain: str = "", **attributes: Any) -> Value:
        """Add an operation. An input is a Value, a constant, or None to leave it out."""
        names = ["" if value is None else self.constant(value).name for value in inputs]
        node = helper.make_node(kind, names, [], domain=domain, **attributes)
        key = hashlib.sha256(node.SerializeToString()).digest()
        node.output.append(f"/{kind}_{len(self._nodes)}")
        return Value(self, self._nodes.setdefault(key, node).output[0])

    def constant(self, value: Any) -> Value:
        if isinstance(value, Value):
            return value
        array = np.asarray(value)
        if array.dtype.kind == "f":
            array = array.astype("f4")
        header = f"{array.dtype} {array.shape}".encode()
        name = f"/{hashlib.sha256(header + array.tobytes()).hexdigest()[:12]}"
        self._constants.setdefault(name, numpy_helper.from_array(array, name))
        return Value(self, name)

    def compact(self, matrix: Array) -> Value:
        """A matrix in 16 bits, with a scale for each row and column. A runtime unpacks it once."""
        rows = np.abs(matrix).max(axis=1, keepdims=True) + 1e-30
        columns = np.abs(matrix / rows).max(axis=0) / 32767 + 1e-30
        levels = np.rint(matrix / rows / columns).astype("i2")
        return self.constant(levels).to(FLOAT) * columns * rows

    def joined(self, values: list[Value]) -> Value:
        return self.op("Concat", *values, axis=1)

    def model(self, metadata: dict[str, str]) -> onnx.ModelProto:
        nodes, constants = [*self._nodes.values()], [*self._constants.values()]
        opsets = {"": OPSET} | {node.domain: ML_OPSET for node in nodes if node.domain}
        model = helper.make_model(
            helper.make_graph(nodes, "fedsift", self._inputs, self._outputs, constants),
            opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
            ir_version=IR_VERSION,
            producer_name="fedsift",
        )
        helper.set_model_props(model, metadata)
        return model
