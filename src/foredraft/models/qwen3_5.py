"""Qwen3.5's text model and Qwen3-Next: gated-delta layers among gated attention, dense or with experts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic, cast

from foredraft.checkpoints.weights import Tensor, Weights
from foredraft.errors import InputError
from foredraft.models.family import NO_ATTENTION, AttentionSpec, Decoder, EmbeddingAndHead, ModelConfig
from foredraft.models.layers import GatedMlp, Modules, PreNormLayer, deinterleave, plus_one
from foredraft.models.mixture import SparseMlp, read_mixture, sparse_layers
from foredraft.models.ops import Attention, DeltaSpec, MixtureSpec, Ops, SequenceOps, Value
from foredraft.models.rope import read_rope
from foredraft.models.settings import Settings

MODEL_TYPES = {"qwen3_5_text": "Qwen3_5", "qwen3_5_moe_text": "Qwen3_5Moe", "qwen3_next": "Qwen3Next"}


@dataclass(frozen=True)
class Qwen35Config(ModelConfig):
    attention_bias: bool
    delta: DeltaSpec  # of the layers that have no attention
    mixture: MixtureSpec | None
    shared_expert: int  # its width
    sparse: tuple[bool, ...]  # by layer

    def tables(self, weights: Weights) -> EmbeddingAndHead:
        tables = super().tables(weights)
        return replace(tables, norm=plus_one(tables.norm))

    def build(self, ops: Ops[Value], weights: Weights) -> Decoder[Value]:
        layers = [Qwen35Layer(self, ops, weights, f"model.layers.{i}", i) for i in range(self.layers)]
        return Decoder(ops, self.tables(weights), layers, self.epsilon)


class Qwen35Layer(PreNormLayer[Value]):
    def __init__(
        self, config: Qwen35Config, ops: Ops[Value], weights: Weights, prefix: str, index: int
    ) -> None:
        modules = Modules(ops, weights, prefix, index, config.layers, config.epsilon, centred_norms=True)
        width, spec = config.hidden_size, config.attention[index]
        mixer = (
            _GatedAttention(modules, ops, width, spec, config.attention_bias)
            if spec.heads
            else _GatedDeltaNet(modules, cast(SequenceOps[Value], ops), width, config.delta)
        )
        mlp = (
            SparseMlp(modules, ops, width, config.mixture, config.shared_expert)
            if config.mixture and config.sparse[index]
            else GatedMlp(modules, width, config.intermediate_size, ops.swiglu, bias=False)
        )
        super().__init__(modules, width, mixer, mlp)


class _GatedAttention(Generic[Value]):
    def __init__(
        self, modules: Modules[Value], ops: Ops[Value], width: int, spec: AttentionSpec, bias: bool
    ) -> None:
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim

        def take(kind: str, *inputs: int) -> list[Tensor]:
            # q_proj holds each head's query, and then its gate.
            both = modules.take(f"self_attn.q_proj.{kind}", 2 * queries, *inputs)
            rest = (modules.take(f"self_attn.{x}_proj.{kind}", keys, *inputs) for x in "kv")
            return [*deinterleave(both, spec.head_dim, spec.head_dim), *rest]

        self._project = ops.linear(
            take("weight", width), take("bias") if bias else (), sensitive=modules.at_edge
        )
        self._query_norm, self._key_norm = (modules.norm(f"self_attn.{x}_norm", spec.head_dim) for x in "qk")
        self._output = modules.linear("self_attn", queries, bias, o_proj=width)
        self._ops, self._index, self._widths = ops, modules.index, (queries, queries, keys, keys)

    def __call__(self, x: Value, attention: Attention[Value], residual: Value) -> Value:
        queries, gates, keys, values = self._ops.split(self._project(x), self._widths)
        attended = attention(self._index, self._query_norm(queries), self._key_norm(keys), values)
        return self._output(self._ops.sigmoid_gate(gates, attended), residual)


class _GatedDeltaNet(Generic[Value]):
    def __init__(self, modules: Modules[Value], ops: SequenceOps[Value], width: int, spec: DeltaSpec) -> None:
        def take(name: str, *shape: int) -> Tensor:
            return modules.take(f"linear_attn.{name}", *shape)

        heads, sharing = spec.value_heads, spec.value_heads // spec.key_heads
        values = heads * spec.value_dim
        channels = 2 * spec.key_heads * spec.key_dim + values
        # Qwen3-Next fuses its projections, with each key head's rows together.
        if modules.has("linear_attn.in_proj_qkvz.weight"):
            runs = *[spec.key_dim] * 2, *[sharing * spec.value_dim] * 2
            *qkv, z = deinterleave(take("in_proj_qkvz.weight", channels + values, width), *runs)
        else:
            qkv, z = [take("in_proj_qkv.weight", channels, width)], take("in_proj_z.weight", values, width)
        if modules.has("linear_attn.in_proj_ba.weight"):
            b_and_a = deinterleave(take("in_proj_ba.weight", 2 * heads, width), sharing, sharing)
        else:
            b_and_a = [take(f"in_proj_{x}.weight", heads, width) for x in "ba"]
        self._project = ops.linear([z, *qkv, *b_and_a], sensitive=modules.at_edge)
        self._rule = ops.gated_delta(
            spec, take("conv1d.weight", channels, 1, spec.taps), take("A_log", heads), take("dt_bias", heads)
        )
        self._norm = ops.rms_norm(take("norm.weight", spec.value_dim), modules.epsilon)  # not zero-centred
        self._output = modules.linear("linear_attn", values, False, out_proj=width)
        self._ops, self._widths = ops, (values, channels + 2 * heads)

    def __call__(self, x: Value, attention: Attention[Value], residual: Value) -> Value:
        gates, inputs = self._ops.split(self._project(x), self._widths)
        return self._output(self._ops.swiglu(gates, self._norm(self._rule(inputs))), residual)


def read_qwen3_5_config(values: Mapping[str, Any], name: str) -> Qwen35Config:
    config = Settings(values, f"{name}'s config.json")
    family = config.get("model_type")
    config.expect_class(f"{MODEL_TYPES[family]}ForCausalLM")
    config.expect("hidden_act", "silu", "swish")
    config.expect("attn_output_gate", True)
    config.expect("output_gate_type", "silu", "swish")
    config.expect("use_sliding_window", False)
    config.ignore("mamba_ssm_dtype", "mlp_only_layers")

    heads, kv_heads, head_dim = config.heads(256)
    rope = read_rope(config, head_dim, config.count("max_position_embeddings", 32768), usual_share=0.25)
    full = AttentionSpec(heads, kv_heads, head_dim, rope, rope.context_length, head_dim**-0.5)
    layers, interval = (
        config.count("num_hidden_layers", most=4096),
        config.count("full_attention_interval", 4),
    )
    linear = config.layers_of_type("linear_attention", [(i + 1) % interval > 0 for i in range(layers)])
    mixture, is_next = None, family == "qwen3_next"
    if family != "qwen3_5_text":
        keys = "num_experts", "num_experts_per_tok", "moe_intermediate_size"
        mixture = read_mixture(config, *keys, renormalise=config.flag("norm_topk_prob", True) or not is_next)
    result = Qwen35Config(
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        intermediate_size=config.count("intermediate_size", mixture.inner if mixture else None),
        attention=tuple(NO_ATTENTION if recurrent else full for recurrent in linear),
        context_length=rope.context_length,
        epsilon=config.positive("rms_norm_eps", 1e-6),
        tied_embeddings=config.flag("tie_word_embeddings"),
        attention_bias=config.flag("attention_bias"),
        delta=_read_delta(config),
        mixture=mixture,
        shared_expert=config.count("shared_expert_intermediate_size", 512) if mixture else 0,
        sparse=sparse_layers(config, layers) if is_next else (mixture is not None,) * layers,
    )
    config.warn_of_unread("Qwen3-Next" if is_next else "Qwen3.5")
    return result


def _read_delta(config: Settings) -> DeltaSpec:
    def size(key: str, default: int) -> int:
        return config.count(f"linear_{key}", default, most=4096)

    key_heads, value_heads = size("num_key_heads", 16), size("num_value_heads", 32)
    if value_heads % key_heads:
        raise InputError(f"{config.source}: linear_num_key_heads must divide linear_num_value_heads")
    widths = size("key_head_dim", 128), size("value_head_dim", 128), size("conv_kernel_dim", 4)
    return DeltaSpec(key_heads, value_heads, *widths, tiled=config.flag("linear_value_heads_tiled"))
