"""The parts that most families' layers share, under transformers' names for their tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

import numpy as np
from numpy.typing import NDArray

from foredraft.checkpoints.weights import LoadedTensor, Tensor, Weights
from foredraft.models.family import AttentionSpec, ModelConfig, plus_one
from foredraft.models.ops import Attention, DenseOps, FullAttention, Linear, Value


def picked(tensor: Tensor, rows: NDArray[np.intp]) -> Tensor:
    """Some rows of a tensor. They are read only when it is packed."""
    return tensor.derive(lambda: tensor.mapped()[rows], shape=(len(rows), *tensor.shape[1:]))


def deinterleave(tensor: Tensor, *widths: int) -> list[Tensor]:
    """Takes apart a tensor whose rows are runs of these widths, over and over."""
    rounds = np.arange(tensor.shape[0]).reshape(-1, sum(widths))
    return [picked(tensor, run.ravel()) for run in np.split(rounds, np.cumsum(widths)[:-1], axis=1)]


def ones(width: int) -> Tensor:
    """The scale of a norm that has none."""
    return LoadedTensor.of("ones", np.ones(width, np.float32))


@dataclass(frozen=True)
class Modules(Generic[Value]):
    """Makes the modules of layer `index`, whose tensors' names start with `prefix`."""

    config: ModelConfig
    ops: DenseOps[Value]
    weights: Weights
    prefix: str
    index: int

    @property
    def at_edge(self) -> bool:
        # The attention sink's huge activations arise in the first layers and cancel in the last. On
        # SmolLM2-360M, sparing those takes little memory, and much of q4's error away.
        edge = self.config.layers // 20
        return not edge <= self.index < self.config.layers - 1 - edge

    def take(self, name: str, *shape: int) -> Tensor:
        return self.weights.take(f"{self.prefix}.{name}", *shape)

    def has(self, name: str) -> bool:
        return f"{self.prefix}.{name}" in self.weights

    def linear(self, module: str, inputs: int, bias: bool, **outputs: int) -> Linear[Value]:
        sensitive = self.at_edge or (self.index < 4 and "down_proj" in outputs)
        widths = {f"{self.prefix}.{module}.{name}": width for name, width in outputs.items()}
        return self.ops.linear(
            [self.weights.take(f"{name}.weight", width, inputs) for name, width in widths.items()],
            [self.weights.take(f"{name}.bias", width) for name, width in widths.items() if bias],
            sensitive=sensitive,
        )

    def norm(self, name: str, width: int) -> Callable[[Value], Value]:
        weight, config = self.take(f"{name}.weight", width), self.config
        return self.ops.rms_norm(plus_one(weight) if config.centred_norms else weight, config.epsilon)


class SelfAttention(Generic[Value]):
    def __init__(
        self,
        modules: Modules[Value],
        spec: AttentionSpec,
        inputs: int,
        outputs: int,
        *,
        qkv_bias: bool,
        output_bias: bool,
        qk_norm: bool,
    ) -> None:
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        self._norms = [modules.norm(f"self_attn.{x}_norm", spec.head_dim) for x in "qk" if qk_norm]
        self._qkv = modules.linear("self_attn", inputs, qkv_bias, q_proj=queries, k_proj=keys, v_proj=keys)
        self._output = modules.linear("self_attn", queries, output_bias, o_proj=outputs)
        self._ops, self._index, self._widths = modules.ops, modules.index, (queries, keys, keys)

    def __call__(self, x: Value, attention: Attention[Value], residual: Value | None = None) -> Value:
        return self._output(attention(self._index, *self.project(x)), residual)

    def project(self, x: Value) -> tuple[Value, Value, Value]:
        queries, keys, values = self._ops.split(self._qkv(x), self._widths)
        if self._norms:
            queries, keys = self._norms[0](queries), self._norms[1](keys)
        return queries, keys, values


class GatedMlp(Generic[Value]):
    def __init__(
        self,
        modules: Modules[Value],
        width: int,
        inner: int,
        gate: Callable[[Value, Value], Value],
        bias: bool,
        name: str = "mlp",
    ) -> None:
        self._gate_up = modules.linear(name, width, bias, gate_proj=inner, up_proj=inner)
        self._down = modules.linear(name, inner, bias, down_proj=width)
        self._ops, self._gate, self._widths = modules.ops, gate, (inner, inner)

    def __call__(self, x: Value, residual: Value | None = None) -> Value:
        return self._down(self._gate(*self._ops.split(self._gate_up(x), self._widths)), residual)


class PreNormLayer(Generic[Value]):
    """Adds `mixer` and then `mlp` to the state, each after a norm. Both take the residual last."""

    def __init__(
        self,
        modules: Modules[Value],
        width: int,
        mixer: Callable[[Value, FullAttention[Value], Value], Value],
        mlp: Callable[[Value, Value], Value],
    ) -> None:
        self._mixer_norm, self._mixer = modules.norm("input_layernorm", width), mixer
        self._mlp_norm, self._mlp = modules.norm("post_attention_layernorm", width), mlp

    def __call__(self, x: Value, attention: FullAttention[Value]) -> Value:
        x = self._mixer(self._mixer_norm(x), attention, x)
        return self._mlp(self._mlp_norm(x), x)
