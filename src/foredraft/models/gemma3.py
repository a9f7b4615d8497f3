"""Gemma 3's text model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic

from foredraft.checkpoints.weights import Tensor, Weights
from foredraft.models.family import AttentionSpec, Decoder, EmbeddingAndHead, ModelConfig
from foredraft.models.layers import GatedMlp, Modules, SelfAttention, plus_one
from foredraft.models.ops import Attention, FullAttention, Ops, Value
from foredraft.models.rope import Rope, read_rope
from foredraft.models.settings import Settings

# Published configs leave out the keys that have transformers' defaults.
_DEFAULTS = {
    "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
    "num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 4096,
}  # fmt: skip


@dataclass(frozen=True)
class Gemma3Config(ModelConfig):
    attention_bias: bool
    soft_cap: float | None  # of the logits

    def tables(self, weights: Weights) -> EmbeddingAndHead:
        tables = super().tables(weights)
        return replace(tables, norm=plus_one(tables.norm))

    def build(self, ops: Ops[Value], weights: Weights) -> Decoder[Value]:
        return Gemma3(self, ops, weights)


class Gemma3(Decoder[Value]):
    def __init__(self, config: Gemma3Config, ops: Ops[Value], weights: Weights) -> None:
        tables, self._config = config.tables(weights), config
        layers = [_Layer(config, ops, weights, index) for index in range(config.layers)]
        super().__init__(ops, tables, layers, config.epsilon)

    def hidden(
        self, embeddings: Value, attention: FullAttention[Value], captures: Sequence[int] = ()
    ) -> tuple[Value, list[Value]]:
        return super().hidden(self.ops.scale(embeddings, self._config.hidden_size**0.5), attention, captures)

    def output_layer(self, rows: Tensor) -> Callable[[Value], Value]:
        logits, cap = super().output_layer(rows), self._config.soft_cap
        return (lambda hidden: self.ops.soft_cap(logits(hidden), cap)) if cap else logits


class _Layer(Generic[Value]):
    """Attention and the MLP each have a norm before and after."""

    def __init__(self, config: Gemma3Config, ops: Ops[Value], weights: Weights, index: int) -> None:
        prefix, width, bias = f"model.layers.{index}", config.hidden_size, config.attention_bias
        modules = Modules(ops, weights, prefix, index, config.layers, config.epsilon, centred_norms=True)
        self._before_attention, self._after_attention, self._before_mlp, self._after_mlp = (
            modules.norm(f"{name}_layernorm", width)
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        self._attention = SelfAttention(
            modules, config.attention[index], width, width, qkv_bias=bias, output_bias=bias, qk_norm=True
        )
        self._ops, self._mlp = ops, GatedMlp(modules, width, config.intermediate_size, ops.geglu, bias=False)

    def __call__(self, x: Value, attention: Attention[Value]) -> Value:
        x = self._ops.add(x, self._after_attention(self._attention(self._before_attention(x), attention)))
        return self._ops.add(x, self._after_mlp(self._mlp(self._before_mlp(x))))


def read_gemma3_config(values: Mapping[str, Any], name: str) -> Gemma3Config:
    config = Settings({**_DEFAULTS, **values}, f"{name}'s config.json")
    config.expect_class("Gemma3ForCausalLM")
    config.expect("model_type", "gemma3_text")
    config.expect("hidden_activation", "gelu_pytorch_tanh")
    config.expect("use_bidirectional_attention", False)
    config.ignore("attn_logit_softcapping", "cache_implementation", "hidden_act")

    heads, kv_heads, head_dim = config.heads(256)
    positions, scale = (
        config.count("max_position_embeddings", 131_072),
        config.positive("query_pre_attn_scalar", 256) ** -0.5,
    )
    full = _rope(
        config,
        "full_attention",
        head_dim,
        positions,
        config.get("rope_theta", 1e6),
        config.get("rope_scaling"),
    )
    local = _rope(
        config, "sliding_attention", head_dim, positions, config.get("rope_local_base_freq", 1e4), None
    )
    specs = {
        False: AttentionSpec(heads, kv_heads, head_dim, full, full.context_length, scale),
        True: AttentionSpec(heads, kv_heads, head_dim, local, config.count("sliding_window"), scale),
    }
    pattern, layers = config.count("sliding_window_pattern", 6), config.count("num_hidden_layers", most=4096)
    usual = [(layer + 1) % pattern > 0 for layer in range(layers)]
    capped = config.get("final_logit_softcapping") is not None
    result = Gemma3Config(
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        intermediate_size=config.count("intermediate_size"),
        attention=tuple(specs[sliding] for sliding in config.sliding_layers(usual)),
        context_length=full.context_length,
        epsilon=config.positive("rms_norm_eps", 1e-6),
        tied_embeddings=config.flag("tie_word_embeddings", True),
        attention_bias=config.flag("attention_bias"),
        soft_cap=config.positive("final_logit_softcapping") if capped else None,
    )
    config.warn_of_unread("Gemma 3")
    return result


def _rope(config: Settings, kind: str, head_dim: int, positions: int, theta: object, scaling: object) -> Rope:
    """New configs hold RoPE's parameters by kind of layer. `theta` and `scaling` are from the old keys."""
    own = config.section("rope_parameters").get(kind)
    values = {"rope_parameters": own, "rope_theta": theta, "rope_scaling": scaling}
    return read_rope(Settings(values, config.source), head_dim, positions)
