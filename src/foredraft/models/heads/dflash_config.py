"""Reads the configs of DFlash and DSpark heads, in each publisher's dialect, into one description."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from foredraft.errors import InputError
from foredraft.models.heads.head import Shape, read_windows, require_fit, without_windows
from foredraft.models.llama import LlamaConfig, read_llama_config
from foredraft.models.settings import Settings

_ABOUT_THE_HEAD = (
    "architectures", "auto_map", "aux_hidden_state_layer_ids", "block_size", "confidence_head_with_markov",
    "dflash_config", "draft_vocab_size", "enable_confidence_head", "final_logit_softcapping",
    "input_embedding_scale", "is_causal", "markov_head_type", "markov_rank", "mask_token_id", "num_anchors",
    "num_target_layers", "output_multiplier", "target_layer_ids",
)  # fmt: skip

# Variants that are not implemented, with the values that turn them off.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention_sink_bias": (False,),
    "attention_value_scale": (1,),
    "is_neox_style": (True,),
    "markov_head_type": ("vanilla",),
    "projector_type": ("dspark",),
    "speculators_model_type": ("dflash", "dspark"),
    "use_swa": (False,),
}


@dataclass(frozen=True)
class DFlashConfig:
    decoder: LlamaConfig  # a layer's window ends at the block's first row
    captures: tuple[int, ...]
    block_size: int
    mask_token: int
    draft_vocab_size: int
    scores_root: bool  # whether each row predicts the token after its own, and not its own
    embedding_scale: float | None
    logit_scale: float
    soft_cap: float | None
    markov_rank: int
    confidence_reads_previous: bool

    @property
    def drafts(self) -> int:
        return self.block_size - (not self.scores_root)

    def block(self, root: int, drafts: int) -> tuple[list[int], range]:
        unscored = int(not self.scores_root)
        return [root, *[self.mask_token] * (drafts + unscored - 1)], range(unscored, drafts + unscored)


def read_dflash_config(values: Mapping[str, Any], name: str, target: Shape) -> DFlashConfig:
    """z-lab's and SpecForge's keys are under dflash_config; speculators' and DeepSpec's are at the top."""
    config = Settings.of(values, name)
    written = config.section("transformer_layer_config").values or values
    own = Settings({**written, **config.values, **config.section("dflash_config").values}, config.source)
    for key, neutral in _NEUTRAL.items():
        own.expect(key, *neutral)
    settings = {key: value for key, value in written.items() if key not in _ABOUT_THE_HEAD}
    # Its layers are Qwen3's, whatever the target's family is.
    decoder = read_llama_config(without_windows(settings) | {"model_type": "qwen3"}, name)
    require_fit(name, decoder.hidden_size, decoder.vocab_size, target)
    names = [own.get(key) for key in ("architectures", "speculators_model_type", "projector_type")]
    theirs = own.get("speculators_model_type") == "dspark"  # speculators has defaults of its own

    def optional(key: str) -> float | None:
        return own.positive(key) if own.get(key) else None

    return DFlashConfig(
        decoder=_with_masks(decoder, own),
        captures=_captures(own, target.layers),
        block_size=own.count("block_size", least=2, most=64),
        mask_token=own.count("mask_token_id", least=0, most=min(decoder.vocab_size, target.vocab_size) - 1),
        draft_vocab_size=own.count("draft_vocab_size", decoder.vocab_size, most=decoder.vocab_size),
        scores_root=own.flag("sample_from_anchor", "dspark" in str(names).lower()),
        embedding_scale=optional("input_embedding_scale"),
        logit_scale=own.positive("output_multiplier", 1),
        soft_cap=optional("final_logit_softcapping"),
        markov_rank=own.count("markov_rank", 256 * theirs, least=0, most=4096),
        confidence_reads_previous=own.flag("confidence_head_with_markov", theirs),
    )


def _captures(config: Settings, layers: int) -> tuple[int, ...]:
    key, shift = "target_layer_ids", 1  # it names layers' outputs, and the other key their inputs
    if not config.get(key):
        key, shift = "aux_hidden_state_layer_ids", 0
    ids = config.get(key)
    usable = isinstance(ids, list) and all(type(i) is int and 0 <= i + shift <= layers for i in ids)
    if not ids or not usable:
        raise InputError(
            f"{config.source}: {key} is {ids!r}, but the model has {layers} layers; use a head for this model"
        )
    return tuple(index + shift for index in ids)


def _with_masks(decoder: LlamaConfig, config: Settings) -> LlamaConfig:
    """Unless a flag says otherwise, only the layers with a window are causal within the block."""
    specs = []
    for spec, window in zip(decoder.attention, read_windows(config, decoder.layers), strict=True):
        usual = window is not None and not config.flag("sliding_window_non_causal")
        causal = config.flag("is_causal", config.flag("causal", usual))
        specs.append(replace(spec, window=window + 1 if window else 1 << 24, causal=causal))
    return replace(decoder, attention=tuple(specs))
