"""A back end as the loader sees it: it sizes a model from its config, and then loads it on a `Device`."""

import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol, TypeVar

from foredraft.backends.device import Device
from foredraft.backends.hardware import thread_count
from foredraft.backends.images import EmbeddingImageReader
from foredraft.backends.native._kernels import Processor
from foredraft.backends.native.packing import AS_STORED
from foredraft.backends.runners.assistant import AssistantRunner
from foredraft.backends.runners.dflash import DFlashRunner
from foredraft.backends.runners.head import HeadRunner
from foredraft.backends.runners.target import TargetRunner
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.tensor import DENSE_TYPES, Quantization, Tensor
from foredraft.checkpoints.weights import Weights
from foredraft.decoding.protocols import ImageReader, Target
from foredraft.models.family import EmbeddingAndHead, ModelConfig
from foredraft.models.heads.assistant import AssistantCheckpoint
from foredraft.models.heads.dflash import DFlashCheckpoint
from foredraft.models.heads.head import Ends, HeadCheckpoint, Shape
from foredraft.models.multimodal import has_causal_images, text_weights
from foredraft.models.registry import read_config

Loaded = TypeVar("Loaded")


@dataclass(frozen=True)
class BackendOptions:
    """Those of `Engine.load`'s arguments that say where and how a model runs."""

    backend: str = "auto"
    weights: str | None = None
    draft_weights: str | None = None
    device: str | None = None
    threads: int | None = None
    cache_tokens: int | None = None
    progress: Callable[[str], None] = lambda stage: None
    kv_cache: str = field(default="f16", kw_only=True)
    processor: Processor | None = field(default=None, kw_only=True)  # a thread pool that engines share


class Loadable(Shape, Protocol):
    """A language model whose config has been checked. Its weights are fetched on first need."""

    context_length: int
    weight_format: str
    weight_bytes: int

    def ends(self) -> Ends: ...

    def bytes_per_token(self, captures: Sequence[int]) -> int: ...

    def load(self, cache_tokens: int, captures: Sequence[int]) -> Target[Any]: ...

    def image_reader(self) -> ImageReader | None: ...


class Backend(ABC):
    name: str
    device_name: str
    isa: str
    device: Device[Any]
    head_format = "q8"  # unless `draft_weights` says otherwise

    def __init__(self, options: BackendOptions) -> None:
        self.options, self.threads = options, thread_count(options.threads)
        self._loaded: weakref.WeakSet[object] = weakref.WeakSet()

    @abstractmethod
    def memory(self) -> int: ...

    @abstractmethod
    def describe(self, checkpoint: Checkpoint, drafts: bool = False) -> Loadable:
        """The target comes first. A model that `drafts` gets the drafter's weight format."""

    def load_head(self, checkpoint: HeadCheckpoint | DFlashCheckpoint, cache_tokens: int) -> Any:
        form = self.options.draft_weights or self.head_format
        if isinstance(checkpoint, DFlashCheckpoint):
            return self.own(DFlashRunner(self.device, checkpoint, form, cache_tokens))
        return self.own(HeadRunner(self.device, checkpoint, form, cache_tokens))

    def load_assistant(self, checkpoint: AssistantCheckpoint, target: Any) -> AssistantRunner:
        form = self.options.draft_weights or self.head_format
        return self.own(AssistantRunner(self.device, checkpoint, form, target))

    def own(self, model: Loaded) -> Loaded:
        self._loaded.add(model)
        return model

    def close(self) -> None:
        """Empties the models that it loaded, since an old request or a traceback may still refer to them."""
        for model in self._loaded:
            vars(model).clear()


class ExactBackend(Backend):
    """It runs our own families, and a row's bits never depend on the other rows."""

    default_formats: tuple[str, str]  # for the float weights of a target and of a draft model

    def describe(self, checkpoint: Checkpoint, drafts: bool = False) -> Loadable:
        return _FamilyModel(self, checkpoint, drafts)

    @abstractmethod
    def matrix_bytes(self, outputs: int, inputs: int, sensitive: bool, weight_format: str) -> int: ...

    @abstractmethod
    def other_bytes(self, config: ModelConfig) -> int:
        """What a model takes beside its matrices, whatever the number of tokens."""

    @abstractmethod
    def bytes_per_token(self, config: ModelConfig, captures: int) -> int: ...

    @abstractmethod
    def load_model(
        self,
        checkpoint: Checkpoint,
        config: ModelConfig,
        weights: Weights,
        weight_format: str,
        cache_tokens: int,
        captures: Sequence[int],
    ) -> TargetRunner: ...


class _FamilyModel:
    def __init__(self, backend: ExactBackend, checkpoint: Checkpoint, drafts: bool) -> None:
        self._backend, self._checkpoint, options = backend, checkpoint, backend.options
        config = replace(read_config(checkpoint.config, checkpoint.name), kv_cache=options.kv_cache)
        self.vocab_size, self.hidden_size, self.layers = config.vocab_size, config.hidden_size, config.layers
        self._config, self.context_length = config, config.context_length
        asked, stored = options.draft_weights if drafts else options.weights, checkpoint.quantization
        if stored and asked:
            warnings.warn(f"{checkpoint.name} is already quantized, so {asked} is not applied", stacklevel=2)
        if checkpoint.description.source.gguf and (stored or not asked):
            self._form = AS_STORED
        else:
            self._form = "q8" if stored else asked or backend.default_formats[drafts]
        matrices = config.matrices()
        if stored or self._form == AS_STORED:
            self.weight_format, bits = stored or _float_format(self.ends().output)
            self.weight_bytes = int(sum(outputs * inputs for outputs, inputs, _ in matrices) * bits / 8)
        else:
            self.weight_format = self._form
            self.weight_bytes = sum(backend.matrix_bytes(*matrix, self._form) for matrix in matrices)
        self.weight_bytes += backend.other_bytes(config)

    def ends(self) -> EmbeddingAndHead:
        return self._config.tables(self._weights)

    def bytes_per_token(self, captures: Sequence[int]) -> int:
        return self._backend.bytes_per_token(self._config, len(captures))

    def load(self, cache_tokens: int, captures: Sequence[int]) -> TargetRunner:
        backend, weights = self._backend, self._weights
        backend.options.progress(f"Loading {self._checkpoint.name}")
        model = backend.load_model(
            self._checkpoint, self._config, weights, self._form, cache_tokens, captures
        )
        return backend.own(model)

    def image_reader(self) -> ImageReader | None:
        if not has_causal_images(self._checkpoint.config):
            return None
        return EmbeddingImageReader(self._checkpoint.description, self._backend.threads)

    @cached_property
    def _weights(self) -> Weights:
        return text_weights(self._checkpoint.open_weights())


def _float_format(tensor: Tensor) -> Quantization:
    return Quantization(tensor.dtype.lower(), 8 * DENSE_TYPES[tensor.dtype].itemsize)
