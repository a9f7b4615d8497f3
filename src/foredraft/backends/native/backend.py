"""The native back end, as the loader sees it."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from foredraft.backends.hardware import memory_limit
from foredraft.backends.native import _kernels
from foredraft.backends.native.assistant import NativeAssistant
from foredraft.backends.native.dflash import NativeDFlash
from foredraft.backends.native.head import NativeHead
from foredraft.backends.native.identity import describe_files, identity_of
from foredraft.backends.native.images import NativeImageReader
from foredraft.backends.native.kv_cache import bytes_per_token, check_cache_format
from foredraft.backends.native.packing import AS_STORED, check_weight_format, matrix_bytes
from foredraft.backends.native.processor import open_processor
from foredraft.backends.native.recurrent import RecurrentTarget, state_budget
from foredraft.backends.native.target import NativeTarget
from foredraft.cache.store import Store
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.tensor import DENSE_TYPES, Quantization, Tensor
from foredraft.checkpoints.weights import Weights
from foredraft.models.family import EmbeddingAndHead
from foredraft.models.heads.assistant import AssistantCheckpoint
from foredraft.models.heads.dflash import DFlashCheckpoint
from foredraft.models.multimodal import has_causal_images, text_weights
from foredraft.models.registry import read_config


class NativeBackend:
    name, device = "native", "cpu"

    def __init__(
        self,
        weights: str | None,
        draft_weights: str | None,
        threads: int,
        progress: Callable[[str], None],
        kv_cache: str = "f16",
        store: Store | None = None,
    ) -> None:
        self._store = store
        check_weight_format("weights", weights)
        check_weight_format("draft_weights", draft_weights)
        self._formats, self._kv_cache = (weights, draft_weights), check_cache_format(kv_cache)
        self._processor, self._progress = open_processor(threads), progress
        self.isa = self._processor.isa

    def memory(self) -> int:
        return memory_limit()

    def describe(self, checkpoint: Checkpoint, drafts: bool = False) -> "_Loadable":
        form = self._formats[drafts]
        if drafts and not checkpoint.description.is_converted:
            form = form or "q6"  # on SmolLM2-135M: a fifth faster than q8, and as often right, unlike q4
        return _Loadable(checkpoint, self._processor, form, self._kv_cache, self._store, self._progress)

    def load_head(self, checkpoint: Any, cache_tokens: int) -> NativeHead | NativeDFlash:
        kind = NativeDFlash if isinstance(checkpoint, DFlashCheckpoint) else NativeHead
        return kind(self._processor, checkpoint, self._formats[1] or "q8", cache_tokens)

    def load_assistant(self, checkpoint: AssistantCheckpoint, target: NativeTarget) -> NativeAssistant:
        return NativeAssistant(self._processor, checkpoint, self._formats[1] or "q8", target)


def _float_format(tensor: Tensor) -> Quantization:
    return Quantization(tensor.dtype.lower(), 8 * DENSE_TYPES[tensor.dtype].itemsize)


class _Loadable:
    def __init__(
        self,
        checkpoint: Checkpoint,
        processor: _kernels.Processor,
        form: str | None,
        kv_cache: str,
        store: Store | None,
        progress: Callable[[str], None],
    ) -> None:
        self._checkpoint, self._processor, self._progress = checkpoint, processor, progress
        self._store = store
        self._config = config = replace(read_config(checkpoint.config, checkpoint.name), kv_cache=kv_cache)
        self.vocab_size, self.hidden_size, self.layers = config.vocab_size, config.hidden_size, config.layers
        self.context_length = config.context_length
        stored, gguf = checkpoint.quantization, checkpoint.description.source.gguf
        if stored and form:
            warnings.warn(f"{checkpoint.name} is already quantized, so {form} is not applied", stacklevel=2)
        self._form = AS_STORED if gguf and (stored or not form) else "q8" if stored else form or "q8"
        matrices = config.matrices()
        if stored or self._form == AS_STORED:
            self.weight_format, bits = stored or _float_format(self.ends().output)
            self.weight_bytes = int(sum(outputs * inputs for outputs, inputs, _ in matrices) * bits / 8)
        else:
            self.weight_format = self._form
            self.weight_bytes = sum(matrix_bytes(*matrix, self._form) for matrix in matrices)
        self.weight_bytes += state_budget(config).bytes  # like weights, they do not grow with the tokens

    def ends(self) -> EmbeddingAndHead:
        return self._config.tables(self._weights)

    def bytes_per_token(self, captures: Sequence[int]) -> int:
        return bytes_per_token(self._config, len(captures))

    def load(self, cache_tokens: int, captures: Sequence[int]) -> NativeTarget:
        weights = self._weights
        self._progress(f"Loading {self._checkpoint.name}")
        files = describe_files(tensor.path for tensor in weights.tensors.values()) if self._store else []
        kind = RecurrentTarget if self._config.shapes.deltas else NativeTarget
        target = kind(self._processor, self._config, weights, self._form, cache_tokens, captures)
        if self._store:
            settings = self._checkpoint.config, self._config.kv_cache, self._form, tuple(captures)
            target.persist(self._store, identity_of(target, files, self._processor.isa, *settings))
        return target

    def image_reader(self) -> NativeImageReader | None:
        if not has_causal_images(self._checkpoint.config):
            return None
        return NativeImageReader(self._checkpoint.description, self._processor.threads)

    @cached_property
    def _weights(self) -> Weights:
        return text_weights(self._checkpoint.open_weights())
