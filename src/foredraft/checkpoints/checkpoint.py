"""A model as it is published: configuration, tokenizer and weights."""

import os
from collections.abc import Mapping
from typing import Any

from foredraft.checkpoints.files import read_object, read_object_if_present
from foredraft.checkpoints.hub import Source
from foredraft.checkpoints.tokenizer import Tokenizer
from foredraft.checkpoints.weights import Weights, list_tensors
from foredraft.errors import InputError


def describes_head(config: Mapping[str, Any]) -> bool:
    marks = ("speculators_model_type", "draft_vocab_size", "eagle_config")
    return any(mark in config for mark in marks) or "eagle" in str(config.get("architectures")).lower()


class Description:
    """A model's or a head's config.json. Mistakes in it are found before any weights are fetched."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        try:
            self.source = Source(name)
            self.name = self.source.name
            if not (self.source.folder / "config.json").exists():
                raise InputError(
                    f"{self.name} has no config.json; give a Hugging Face model with safetensors"
                )
        except OSError as error:
            raise InputError(f"cannot read {name}: {error.strerror}") from None
        self.config = read_object(self.source.folder / "config.json")


class Checkpoint:
    def __init__(self, description: Description) -> None:
        self._source, self.name, self.config = description.source, description.name, description.config
        if describes_head(self.config):
            raise InputError(f"{self.name} is a draft head; give it as the draft, beside its own model")
        self.generation_config = read_object_if_present(self._source.folder / "generation_config.json")
        self.tokenizer = Tokenizer(self._source.folder)

        # Any of the three places may name one that the others lack, such as the end of a turn.
        named = [self.generation_config.get("eos_token_id"), self.config.get("eos_token_id")]
        ids = [token for entry in named for token in (entry if isinstance(entry, list) else [entry])]
        if not all(token is None or type(token) is int for token in ids):
            raise InputError(f"{self.name}: eos_token_id must be a token id or a list of them")
        self.end_tokens = frozenset(token for token in [*ids, self.tokenizer.end_token] if token is not None)

    def sibling(self, description: Description) -> "Checkpoint":
        """Opens a checkpoint that must share this one's tokenizer."""
        other = Checkpoint(description)
        if difference := self.tokenizer.first_difference(other.tokenizer):
            raise InputError(
                f"{other.name} has another tokenizer than {self.name} ({difference}); "
                "draft with a model of the same family, or with n-grams alone"
            )
        return other

    def open_weights(self) -> Weights:
        return Weights(self.name, list_tensors(self._source))
