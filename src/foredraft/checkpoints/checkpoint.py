"""A model as it is published: configuration, tokenizer and weights."""

import os
from functools import cached_property

from foredraft.checkpoints.files import read_object, read_object_if_present
from foredraft.checkpoints.hub import Source
from foredraft.checkpoints.tokenizer import Tokenizer
from foredraft.checkpoints.weights import Weights
from foredraft.errors import InputError


class Checkpoint:
    """Opening one reads only its description, so a mistake is found before any weights are fetched."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self._source = Source(name)
        self.name, folder = self._source.name, self._source.folder
        if not (folder / "config.json").exists():
            raise InputError(
                f"{self.name} has no config.json; give a Hugging Face model with safetensors weights"
            )
        self.config = read_object(folder / "config.json")
        self.generation_config = read_object_if_present(folder / "generation_config.json")

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._source.folder)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """Any of the three places may name one that the others lack, such as the end of a turn."""
        named = [self.generation_config.get("eos_token_id"), self.config.get("eos_token_id")]
        ids = [token for entry in named for token in (entry if isinstance(entry, list) else [entry])]
        if not all(token is None or type(token) is int for token in ids):
            raise InputError(f"{self.name}: eos_token_id must be a token id or a list of them")
        return frozenset(token for token in [*ids, self.tokenizer.end_token] if token is not None)

    def open_weights(self) -> Weights:
        return Weights(self._source)
