"""Reads the config.json of Llama, Mistral, Qwen2 and Qwen3 models into one description."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from foredraft.errors import InputError
from foredraft.models.rope import Rope, read_rope
from foredraft.models.settings import Settings

_FAMILIES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}

# Options that change a model's arithmetic, with the values under which they do nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "hidden_activation": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "attention_multiplier": (),
    "attn_logit_softcapping": (),
    "clip_qkv": (),
    "dual_chunk_attention_config": (),
    "embedding_multiplier": (1,),
    "final_logit_softcapping": (),
    "is_causal": (True,),
    "logit_scale": (1,),
    "logits_scaling": (1,),
    "no_rope_layers": (),
    "num_experts": (0,),
    "num_local_experts": (0,),
    "quantization": (),
    "quantization_config": (),
    "query_pre_attn_scalar": (),
    "residual_multiplier": (1,),
    "rope_interleaved": (False,),
    "use_mrope": (False,),
    "use_qk_norm": (False,),
}

# Keys that describe training, tooling or tokens, and have no part in a forward pass.
_BOOKKEEPING = (
    "_", "attention_dropout", "bos_token_id", "dtype", "eos_token_id", "initializer_range",
    "is_llama_config", "max_length", "mtp_", "num_mtp", "num_nextn", "pad_token_id", "pretraining_tp",
    "torch_dtype", "transformers", "unsloth", "use_cache",
)  # fmt: skip


@dataclass(frozen=True)
class LlamaConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # for each layer, how many positions it attends to
    context_length: int
    epsilon: float
    rope: Rope
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool

    @property
    def layers(self) -> int:
        return len(self.windows)


def is_llama_style(values: Mapping[str, Any]) -> bool:
    return values.get("model_type") in tuple(_FAMILIES)


def read_llama_config(values: Mapping[str, Any], name: str) -> LlamaConfig:
    # An absent window is transformers' default, and only a null turns it off.
    defaults = {} if values.get("model_type") == "llama" else {"sliding_window": 4096}
    config = Settings({**defaults, **values}, f"{name}'s config.json")
    family = _family(config)
    for key, neutral in _NEUTRAL.items():
        config.expect(key, *neutral)

    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads", most=4096)
    kv_heads = config.count("num_key_value_heads", heads)
    head_dim = config.count("head_dim", 128 if family == "qwen3" else hidden_size // heads, most=4096)
    if heads % kv_heads or head_dim % 2:
        raise InputError(f"{config.source}: num_key_value_heads must divide the heads, and head_dim be even")
    positions = config.count("max_position_embeddings", 2048 if family == "llama" else 32768)
    rope = read_rope(config, head_dim, positions)
    if family not in ("llama", "qwen3"):
        config.expect("attention_bias", family == "qwen2")
    if family != "llama":
        config.expect("mlp_bias", False)
    attention_bias = config.flag("attention_bias")

    result = LlamaConfig(
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=config.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=_windows(config, family, rope.context_length),
        context_length=rope.context_length,
        epsilon=config.positive("rms_norm_eps", 1e-6),
        rope=rope,
        tied_embeddings=config.flag("tie_word_embeddings"),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias and family != "qwen2",
        mlp_bias=config.flag("mlp_bias"),
        qk_norm=family == "qwen3",
    )
    if unknown := sorted(key for key in config.unread if not key.startswith(_BOOKKEEPING)):
        warnings.warn(f"{config.source}: a {family} model has no option {', '.join(unknown)}", stacklevel=2)
    return result


def _family(config: Settings) -> str:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in _FAMILIES:
        raise InputError(
            f"{config.source}: model_type {family!r} is not implemented on the native back end; "
            f"{', '.join(_FAMILIES)} are"
        )
    causal = f"{_FAMILIES[family]}ForCausalLM"
    config.expect("architectures", [], [causal], [causal.replace("Llama", "LLaMA")])
    custom_code = config.get("auto_map", {})
    if not isinstance(custom_code, dict) or "AutoModelForCausalLM" in custom_code:
        raise InputError(f"{config.source}: auto_map asks for the checkpoint's own code, which is never run")
    return family


def _windows(config: Settings, family: str, context_length: int) -> tuple[int, ...]:
    layers = config.count("num_hidden_layers", most=4096)
    if family == "llama":
        config.expect("sliding_window")
    slides = family == "mistral" or config.flag("use_sliding_window")
    window = config.count("sliding_window", context_length, least=int(slides))
    first_sliding = 0 if family == "mistral" else config.count("max_window_layers", 28, least=0)
    usual = ["sliding_attention" if layer >= first_sliding else "full_attention" for layer in range(layers)]
    kinds = config.get("layer_types", usual)
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise InputError(f"{config.source}: layer_types must list {layers} layers")
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            raise InputError(f"{config.source}: layer_types {kind!r} is not implemented")
    return tuple(window if slides and kind == "sliding_attention" else context_length for kind in kinds)
