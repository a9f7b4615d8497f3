"""Puts our attention into one of transformers' models, so that it scores trees of several sequences."""

from typing import Any

import torch
import transformers
from transformers.cache_utils import get_layer_types_and_kwargs
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from foredraft.backends.torch.attention import Pass, Style

IMPLEMENTATION = "foredraft"
# transformers hands a 4-D mask straight on, and makes no mask of its own.
NO_MASK = torch.ones(1, 1, 1, 1, dtype=torch.bool)


def can_pack(model: Any) -> bool:
    """Whether attention is all that mixes its rows, gated-delta layers aside."""
    config = model.config.get_text_config(decoder=True)
    kinds = set(get_layer_types_and_kwargs(config)[0]) - {"full_attention", "sliding_attention", "dummy"}
    rope = str(config.to_dict().get("rope_parameters"))
    by_length = "dynamic" in rope or "longrope" in rope  # another request's length would change its angles
    return not by_length and (not kinds or (kinds == {"linear_attention"} and bool(delta_layers(model))))


def delta_layers(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if name.endswith(".linear_attn")}


def windows_of(config: Any) -> list[int | None]:
    kinds, options = get_layer_types_and_kwargs(config)
    declared = config.to_dict().get("layer_types") or kinds  # a layer that borrows its keys is a "dummy"
    return [
        own.get("sliding_window") or config.sliding_window if kind == "sliding_attention" else None
        for kind, own in zip(declared, options, strict=True)
    ]


def _attend(
    module: Any,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    *,
    current_pass: Pass,
    windows: list[int | None],
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **_: object,
) -> tuple[torch.Tensor, None]:
    style = Style(windows[module.layer_idx], scaling, softcap, s_aux)
    own_mask = None if mask is None or mask.numel() == 1 else mask
    return current_pass.attend(module.layer_idx, queries, keys, values, style, own_mask)[None], None


transformers.AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)  # for images, whose tokens may see ahead
