"""What a model family declares. Back ends and heads know a model only by this."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, cast

import numpy as np

from foredraft.checkpoints.weights import LoadedTensor, Tensor, Weights
from foredraft.models.ops import DeltaSpec, Expert, FullAttention, MixtureSpec, Ops, Value
from foredraft.models.rope import Rope


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's attention, and so what the layer keeps in the KV cache."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    window: int  # how many positions a row sees, its own included
    scale: float
    source: int | None = None  # the layer whose keys and values it reads, storing none of its own
    causal: bool = True  # if not, the rows of a block see each other both ways

    @property
    def stores(self) -> bool:
        return self.heads > 0 and self.source is None


NO_ATTENTION = AttentionSpec(0, 0, 0, Rope((), 1.0, 0), 0, 1.0)  # for a recurrent layer


@dataclass(frozen=True)
class EmbeddingAndHead:
    """The tensors at a model's two ends, which draft heads borrow or start from."""

    embedding: Tensor
    output: Tensor
    norm: Tensor


class Decoder(Generic[Value]):
    """A stack of layers, a final norm and the output layer."""

    def __init__(
        self,
        ops: Ops[Value],
        tables: EmbeddingAndHead,
        layers: Sequence[Callable[[Value, FullAttention[Value]], Value]],
        epsilon: float,
    ) -> None:
        self.ops, self.tables, self.layers = ops, tables, layers
        self.norm = ops.rms_norm(tables.norm, epsilon)

    def hidden(
        self, embeddings: Value, attention: FullAttention[Value], captures: Sequence[int] = ()
    ) -> tuple[Value, list[Value]]:
        """The last layer's output, and the states in `captures`, numbered as `Shape` says."""
        return self._through(self.layers, embeddings, attention, captures)

    def _through(
        self,
        layers: Sequence[Callable[[Value, FullAttention[Value]], Value]],
        x: Value,
        attention: FullAttention[Value],
        captures: Sequence[int],
    ) -> tuple[Value, list[Value]]:
        inputs = {}
        for index, layer in enumerate(layers):
            if index in captures:
                inputs[index] = x
            x = layer(x, attention)
        inputs[len(self.layers)] = x
        if len(self.layers) + 1 in captures:
            inputs[len(self.layers) + 1] = self.norm(x)
        return x, [inputs[index] for index in captures]

    def output_layer(self, rows: Tensor) -> Callable[[Value], Value]:
        """From the last layer's output to logits. `rows` is `tables.output`, or some of it."""
        linear = self.ops.linear([rows], sensitive=True)
        return lambda hidden: linear(self.norm(hidden))


@dataclass(frozen=True)
class ModelConfig(ABC):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    attention: tuple[AttentionSpec, ...]  # by layer
    context_length: int
    epsilon: float
    tied_embeddings: bool
    kv_cache: str = field(default="f16", kw_only=True)  # the format of its keys and values

    @property
    def layers(self) -> int:
        return len(self.attention)

    @abstractmethod
    def build(self, ops: Ops[Value], weights: Weights) -> Decoder[Value]: ...

    def tables(self, weights: Weights) -> EmbeddingAndHead:
        names = ["model.embed_tokens.weight", "lm_head.weight"]
        if self.tied_embeddings:  # either may stand for both; where both are stored, both are used
            names = [name for name in names if name in weights] or names
        embedding, output = (weights.take(names[i], self.vocab_size, self.hidden_size) for i in (0, -1))
        return EmbeddingAndHead(embedding, output, weights.take("model.norm.weight", self.hidden_size))

    def matrices(self) -> list[tuple[int, int, bool]]:
        """Each linear layer's outputs, inputs and sensitivity."""
        return self.shapes.matrices

    @cached_property
    def shapes(self) -> "ShapeTracer":
        shapes = ShapeTracer()
        model = self.build(cast(Ops[None], shapes), _Placeholders("", []))
        model.output_layer(model.tables.output)
        return shapes


class _Placeholders(Weights):
    def take(self, name: str, *shape: int, integers: bool = False) -> Tensor:
        return LoadedTensor(name, Path(), 0, "F32", shape, np.broadcast_to(np.float32(0), shape))


class ShapeTracer:
    """What a model is made of, found by building it without weights."""

    def __init__(self) -> None:
        self.matrices: list[tuple[int, int, bool]] = []
        self.mixtures: list[tuple[MixtureSpec, int]] = []  # with the weights of one expert
        self.deltas: list[DeltaSpec] = []
        self.operations: set[str] = set()  # the others that hold weights

    def linear(self, weights: Sequence[Tensor], biases: object = (), *, sensitive: bool = False) -> None:
        self.matrices += [(weight.shape[0], weight.shape[1], sensitive) for weight in weights]

    def experts(self, experts: Sequence[Expert], spec: MixtureSpec) -> None:
        for expert in experts:
            self.linear([*expert.gate_up, expert.down])
        self.mixtures.append((spec, 3 * math.prod(experts[0].down.shape)))

    def gated_delta(self, spec: DeltaSpec, *weights: Tensor) -> None:
        self.deltas.append(spec)

    def weights_read(self, rows: int) -> float:
        """How many weights a pass reads, if its rows choose their experts independently."""
        unread = (
            size * spec.experts * (1 - spec.active / spec.experts) ** rows for spec, size in self.mixtures
        )
        return sum(outputs * inputs for outputs, inputs, _ in self.matrices) - sum(unread)

    def __getattr__(self, operation: str) -> Callable[..., Any]:
        if operation.startswith("_"):
            raise AttributeError(operation)
        self.operations.add(operation)
        return lambda *arguments, **options: None
