"""An MTP head whose layer is transformers' own, where no family of ours reads its config, as for DeepSeek."""

from typing import Any, NoReturn

import torch
import transformers

from foredraft.backends.torch.attention import Pass
from foredraft.backends.torch.ops import TorchOps, to_torch
from foredraft.backends.torch.packing import IMPLEMENTATION, NO_MASK
from foredraft.backends.torch.pretrained import load_strictly, make_config
from foredraft.models.family import ModelConfig
from foredraft.models.heads.mtp import UNNEEDED, Mtp, MtpCheckpoint
from foredraft.models.ops import Attention


class TransformersMtp(MtpCheckpoint):
    @property
    def decoder(self) -> ModelConfig:
        return _Sizes(self.embedding.shape[0], self.captured_width, 0, (), 0, 0, False)

    def build(self, ops: Any) -> Mtp[Any]:
        return _build(self, ops)


class _Sizes(ModelConfig):
    """It declares no attention, since the cache takes its shapes from what the layer stores."""

    def build_layer(self, modules: object) -> NoReturn:
        raise NotImplementedError


def _build(head: MtpCheckpoint, ops: TorchOps) -> Mtp[torch.Tensor]:
    """The layer and the final norm load as a model of one layer, so transformers converts their tensors."""
    names, weights = head.names, head.weights
    outside = (names.embedding_norm, names.state_norm, names.projection, names.final_norm)
    tensors = {
        name.replace(names.block, "layers.0", 1): to_torch(tensor)
        for name, tensor in weights.tensors.items()
        if not name.startswith(outside) and not name.endswith(UNNEEDED)
    }
    tensors["norm.weight"] = to_torch(weights.take(f"{names.final_norm}.weight", head.captured_width))
    tensors["embed_tokens.weight"] = torch.zeros(1, head.captured_width)
    has_experts = any("experts" in name for name in tensors)
    config = make_config(_one_layer(dict(head.config.settings), has_experts), weights.name)
    model_class: Any = transformers.MODEL_MAPPING[type(config)]
    model = load_strictly(
        model_class, f"{weights.name}'s MTP layer", None, config, ops.dtype, state_dict=tensors
    )
    model.to(ops.device).config._attn_implementation = IMPLEMENTATION

    def block(x: torch.Tensor, attention: Attention[torch.Tensor]) -> torch.Tensor:
        assert isinstance(attention, Pass)
        inputs = {"position_ids": attention.positions[None], "attention_mask": NO_MASK, "use_cache": False}
        outputs = model(inputs_embeds=x[None], current_pass=attention, windows=[None], **inputs)
        hidden: torch.Tensor = outputs[0][0]
        return hidden

    centred = bool(head.config.layer and head.config.layer.centred_norms)
    return Mtp(ops, weights, names, block, head.output, config.rms_norm_eps, centred)


def _one_layer(settings: dict[str, Any], experts: bool) -> dict[str, Any]:
    settings |= {"num_hidden_layers": 1, "vocab_size": 1, "tie_word_embeddings": False}
    settings |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    by_layer = {
        "layer_types": ["full_attention"],
        "first_k_dense_replace": int(not experts),
        "mlp_layer_types": ["sparse" if experts else "dense"],
        "mlp_only_layers": [] if experts else [0],
        "decoder_sparse_step": 1,
    }
    return settings | by_layer
