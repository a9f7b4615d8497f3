"""The torch back end, as the loader sees it."""

import gc
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from foredraft.backends.backend import Backend, BackendOptions
from foredraft.backends.torch.adapt import Adapted, adapt
from foredraft.backends.torch.device import TorchDevice
from foredraft.backends.torch.image_reader import TorchImageReader
from foredraft.backends.torch.mtp_block import TransformersMtp
from foredraft.backends.torch.ops import DeviceTensor
from foredraft.backends.torch.placement import Placement
from foredraft.backends.torch.pretrained import Pretrained
from foredraft.backends.torch.target import TorchTarget, context_length_of
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.models.family import Ends
from foredraft.models.heads.mtp import MtpCheckpoint


class TorchBackend(Backend):
    name = "torch"

    def __init__(self, options: BackendOptions) -> None:
        super().__init__(options)
        self.placement = Placement(options.device, options.weights, options.draft_weights, self.threads)
        self.device_name, self.isa = str(self.placement.device), self.placement.isa
        self._dtypes = self.placement.dtypes(None, 0)  # for a draft model whose target is on another back end

    def memory(self) -> int:
        return self.placement.memory()

    def describe(self, checkpoint: Checkpoint, drafts: bool = False) -> "TorchLoadable":
        model = Pretrained(checkpoint.description)
        if not drafts:
            self._dtypes = self.placement.dtypes(model.config.dtype, model.parameters)
            self.device = TorchDevice(self.placement.device, self._dtypes[1])
        return TorchLoadable(self, model, self._dtypes[drafts], drafts)

    def load_head(self, checkpoint: Any, cache_tokens: int) -> Any:
        if isinstance(checkpoint, MtpCheckpoint) and not checkpoint.config.decoder:
            checkpoint = TransformersMtp(**vars(checkpoint))
        return super().load_head(checkpoint, cache_tokens)

    def close(self) -> None:
        super().close()
        gc.collect()  # transformers' models have cycles
        if self.placement.device.type != "cpu":
            getattr(torch, self.placement.device.type).empty_cache()


class TorchLoadable:
    def __init__(
        self, backend: TorchBackend, pretrained: Pretrained, dtype: torch.dtype, drafts: bool
    ) -> None:
        self._backend, self.pretrained, self._dtype, self._drafts = backend, pretrained, dtype, drafts
        text = pretrained.text
        self.vocab_size, self.hidden_size = int(text.vocab_size), int(text.hidden_size)
        self.layers, self.context_length = int(text.num_hidden_layers), context_length_of(text) or 0
        self.weight_format = str(dtype).removeprefix("torch.")
        self.weight_bytes = pretrained.parameters * dtype.itemsize
        self._adapted: Adapted

    def weights(self) -> Any:
        self.pretrained.fetch()
        self._backend.options.progress(f"Loading {self.pretrained.name}")
        return self.pretrained.load(self._dtype, self._backend.placement.device)

    def bytes_per_token(self, captures: Sequence[int]) -> int:
        """Only a trial run tells, so this loads the weights."""
        self._adapted = adapt(self.weights(), self.pretrained.name, captures)
        return self._adapted.bytes_per_token

    def ends(self) -> Ends:
        model = self._adapted.model
        tables = {"embedding": model.get_input_embeddings(), "output": model.get_output_embeddings()}
        return Ends(*(DeviceTensor.of(name, table.weight) for name, table in tables.items()))

    def load(self, cache_tokens: int, captures: Sequence[int]) -> TorchTarget:
        if not self._drafts:
            warnings.warn(
                "on the torch back end, rounding depends on a pass's shape: replies keep the model's "
                "distribution, but drafts and batching can change the text"
                + (", though rarely" if self._dtype.itemsize > 2 else ""),
                stacklevel=4,
            )
        return self._backend.own(self._adapted.kind(self._adapted.model, cache_tokens, captures))

    def image_reader(self) -> TorchImageReader | None:
        return (
            TorchImageReader(self._adapted.model, self.pretrained.source)
            if self.pretrained.sees_images
            else None
        )
