"""`Ops` that add nodes to an ONNX graph. A value is [1, rows, width]."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from foredraft.checkpoints.weights import Tensor
from foredraft.models.ops import Linear

Port = tuple[type[np.generic], Sequence[int | str]]  # an input's or output's type and shape

_OPSET, _IR_VERSION = 15, 8
_LARGEST_INLINE = 1_900_000_000  # bytes; protobuf stops at 2 GB


@dataclass(frozen=True)
class Wire:
    name: str
    width: int


class OnnxOps:
    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, NDArray[Any]] = {}

    def node(
        self, operator: str, *inputs: str | float | Sequence[int] | NDArray[Any], **attributes: Any
    ) -> str:
        """Inputs that are not names become constants."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        name = f"{operator}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def linear(
        self, weights: Sequence[Tensor], biases: Sequence[Tensor] = (), *, sensitive: bool = False
    ) -> Linear[Wire]:
        def apply(x: Wire, residual: Wire | None = None) -> Wire:
            matrix = _joined(weights).T
            out = self.node("MatMul", x.name, matrix)
            out = self.node("Add", out, _joined(biases)) if biases else out
            return Wire(self.node("Add", residual.name, out) if residual else out, matrix.shape[1])

        return apply

    def rms_norm(self, weight: Tensor, epsilon: float) -> Callable[[Wire], Wire]:
        def apply(x: Wire) -> Wire:
            runs = self.node("Reshape", x.name, [1, -1, weight.shape[0]])
            mean = self.node("ReduceMean", self.node("Pow", runs, 2.0), axes=[-1])
            unit = self.node("Div", runs, self.node("Sqrt", self.node("Add", mean, epsilon)))
            return Wire(
                self.node("Reshape", self.node("Mul", unit, _joined([weight])), [1, -1, x.width]), x.width
            )

        return apply

    def split(self, x: Wire, widths: Sequence[int]) -> Sequence[Wire]:
        return [
            Wire(self.node("Slice", x.name, [end - width], [end], [2]), width)
            for width, end in zip(widths, accumulate(widths), strict=True)
        ]

    def concat(self, parts: Sequence[Wire]) -> Wire:
        return Wire(
            self.node("Concat", *(part.name for part in parts), axis=2), sum(part.width for part in parts)
        )

    def swiglu(self, gate: Wire, up: Wire) -> Wire:
        silu = self.node("Mul", gate.name, self.node("Sigmoid", gate.name))
        return Wire(self.node("Mul", silu, up.name), gate.width)

    def save(self, path: Path, inputs: Mapping[str, Port], outputs: Mapping[str, tuple[str, Port]]) -> None:
        """Writes the nodes added so far, and begins an empty graph. An output is a node and its port."""
        renamed = {node: name for name, (node, _) in outputs.items()}
        for node in self._nodes:
            for names in (node.input, node.output):
                names[:] = [renamed.get(name, name) for name in names]
        graph = helper.make_graph(
            self._nodes,
            path.stem,
            [_declare(name, port) for name, port in inputs.items()],
            [_declare(name, port) for name, (_, port) in outputs.items()],
        )
        model = helper.make_model(
            graph,
            producer_name="foredraft",
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid("", _OPSET)],
        )
        for name, value in self._constants.items():
            model.graph.initializer.add().CopyFrom(numpy_helper.from_array(value, name))
        large = sum(value.nbytes for value in self._constants.values()) > _LARGEST_INLINE
        onnx.save(model, path, save_as_external_data=large, location=f"{path.name}.data")
        self._nodes, self._constants = [], {}

    def _constant(self, value: float | Sequence[int] | NDArray[Any]) -> str:
        name = f"constant_{len(self._constants)}"
        self._constants[name] = np.array(value, np.float32) if isinstance(value, float) else np.asarray(value)
        return name


def _joined(tensors: Sequence[Tensor]) -> NDArray[np.float32]:
    return np.concatenate([tensor.float32() for tensor in tensors])


def _declare(name: str, port: Port) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(port[0])), port[1])
