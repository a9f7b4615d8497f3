"""An EAGLE-3 head's files, checked against its target and completed from it."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from foredraft.checkpoints.checkpoint import Description
from foredraft.checkpoints.pickled import PICKLED_FILE, list_pickled_tensors
from foredraft.checkpoints.weights import Tensor, Weights, has_safetensors, list_tensors
from foredraft.errors import InputError
from foredraft.models.eagle3 import Eagle3
from foredraft.models.eagle3_config import Eagle3Config, read_eagle3_config
from foredraft.models.llama import Tables
from foredraft.models.llama_config import LlamaConfig
from foredraft.models.ops import Ops, Value

EMBEDDING, _OUTPUT = "embed_tokens.weight", "lm_head.weight"
_UNNEEDED = ("t2d", "rotary_emb.inv_freq", "verifier_norm.weight", "verifier_lm_head.weight")


@dataclass(frozen=True)
class Eagle3Checkpoint:
    config: Eagle3Config
    weights: Weights
    embedding: Tensor  # by the target's ids
    vocabulary: NDArray[np.int64]  # the target's id for each of the head's logits

    def build(self, ops: Ops[Value]) -> Eagle3[Value]:
        model = Eagle3(self.config, ops, self.weights)
        self.weights.refuse_unused(_UNNEEDED)
        return model


def open_eagle3(description: Description, target: LlamaConfig, tables: Tables) -> Eagle3Checkpoint:
    name, tensors = description.name, _list(description)
    config = read_eagle3_config(
        description.config, name, target, midlayer=any(t.name.startswith("midlayer.") for t in tensors)
    )
    decoder, same_width = config.decoder, config.decoder.hidden_size == target.hidden_size
    whole_vocabulary = config.draft_vocab_size == decoder.vocab_size
    if "eagle_config" in description.config and config.first_layer == "layers.0" and whole_vocabulary:
        tensors.insert(0, replace(tables.output, name=_OUTPUT))  # ModelOpt's heads may share it
    weights = Weights(name, tensors)

    embedding = tables.embedding
    if EMBEDDING in weights or not same_width:
        embedding = weights.take(EMBEDDING, decoder.vocab_size, decoder.hidden_size)
    vocabulary = np.arange(config.draft_vocab_size)
    if "d2t" in weights or not whole_vocabulary:
        vocabulary += weights.take("d2t", config.draft_vocab_size, integers=True).read()
    in_range = vocabulary.min() >= 0 and vocabulary.max() < decoder.vocab_size
    if not in_range or len(np.unique(vocabulary)) < len(vocabulary):
        raise InputError(f"{name}: d2t must hold offsets that lead to distinct token ids; export it again")
    return Eagle3Checkpoint(config, weights, embedding, vocabulary)


def _list(description: Description) -> list[Tensor]:
    source = description.source
    if not has_safetensors(source):
        source.fetch([PICKLED_FILE])
        if (source.folder / PICKLED_FILE).is_file():
            return list_pickled_tensors(source.folder / PICKLED_FILE)
    return list_tensors(source)
