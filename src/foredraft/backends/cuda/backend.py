"""The CUDA back end: our own Triton kernels, on an NVIDIA GPU."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from foredraft.backends.backend import BackendOptions, ExactBackend, FamilyModel
from foredraft.backends.cuda.check import check_ops, check_rows
from foredraft.backends.cuda.device import CudaDevice
from foredraft.backends.cuda.formats import BF16, Q8, format_of
from foredraft.backends.cuda.gpu import Gpu
from foredraft.backends.cuda.kv_cache import bytes_per_token
from foredraft.backends.cuda.ops import delta_floats
from foredraft.backends.native.backend import NativeBackend
from foredraft.backends.runners.assistant import AssistantRunner
from foredraft.backends.runners.target import TargetRunner
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.decoding.protocols import MAX_PASS_ROWS
from foredraft.errors import BackendRefusal, InputError
from foredraft.models.family import ModelConfig
from foredraft.models.ops import DeltaSpec

_SCRATCH_BYTES = 1 << 30  # of the largest graph, and of sampling
_LEAST_CACHE = 2048  # tokens. A GPU with no room for them is of less use than the CPU.


class CudaBackend(ExactBackend):
    name = "cuda"

    def __init__(self, options: BackendOptions, gpu: Gpu, has_cache_dir: bool = False) -> None:
        super().__init__(options)
        self._has_cache_dir = has_cache_dir
        self._gpu, self.device, self.device_name, self.isa = gpu, CudaDevice(gpu), str(gpu.device), gpu.isa
        self._use_format("bf16")

    def memory(self) -> int:
        with self._refusing():
            return max(self._gpu.free_memory() - _SCRATCH_BYTES, 0)

    def describe(self, checkpoint: Checkpoint, drafts: bool = False) -> FamilyModel:
        model = super().describe(checkpoint, drafts)
        if not drafts and self._shortfall(model) and model.form == "bf16" and not self.options.weights:
            self._use_format("q8")
            if not self._shortfall(model := super().describe(checkpoint)):
                warnings.warn(
                    f"{checkpoint.name} does not fit the GPU in bf16, so it runs at q8", stacklevel=2
                )
        if not drafts and (shortfall := self._shortfall(model)):
            raise BackendRefusal(shortfall)
        return model

    def model_bytes(self, model: FamilyModel) -> int:
        config = model.config
        logits = 2 * 4 * MAX_PASS_ROWS * config.vocab_size  # with the copy that a soft cap or the check makes
        if model.stored:
            matrices = (tensor for tensor in model.weights.tensors.values() if len(tensor.shape) > 1)
            return logits + sum(
                format_of(x, model.form).bytes_for(math.prod(x.shape[:-1]), x.shape[-1]) for x in matrices
            )
        form = Q8 if model.form == "q8" else BF16
        shared = config.tied_embeddings and form == BF16
        tables = [*config.shapes.tables, *[(config.vocab_size, config.hidden_size)] * (not shared)]
        matrices_bytes = sum(form.bytes_for(outputs, inputs) for outputs, inputs, _ in config.shapes.matrices)
        return logits + matrices_bytes + sum(BF16.bytes_for(*shape) for shape in tables)

    def bytes_per_token(self, config: ModelConfig, captures: int) -> int:
        return bytes_per_token(config, captures)

    def delta_floats(self, spec: DeltaSpec) -> tuple[int, int]:
        return delta_floats(spec)

    def load_model(self, model: FamilyModel, cache_tokens: int, captures: Sequence[int]) -> TargetRunner:
        with self._refusing():
            if not model.drafts:  # a drafter cannot change the text
                self.options.progress("Compiling and checking the GPU's kernels")
                check_ops(model, self, NativeBackend(BackendOptions(threads=1)), self._gpu)
            target = super().load_model(model, cache_tokens, captures)
            if not model.drafts:
                check_rows(target, self._gpu)
                if self._has_cache_dir:
                    warnings.warn("cache_dir keeps no prefixes on the cuda back end", stacklevel=2)
            target.weight_bytes = model.weight_bytes
            return target

    def load_head(self, checkpoint: Any, cache_tokens: int) -> Any:
        with self._refusing():
            return super().load_head(checkpoint, cache_tokens)

    def load_assistant(self, checkpoint: Any, target: Any) -> AssistantRunner:
        with self._refusing():
            return super().load_assistant(checkpoint, target)

    def close(self) -> None:
        super().close()
        self._gpu.release_unused_memory()

    def _use_format(self, weight_format: str) -> None:
        self.default_formats, self.head_format = (weight_format, weight_format), weight_format

    def _shortfall(self, model: FamilyModel) -> str | None:
        asked = self.options.cache_tokens
        tokens = asked if type(asked) is int else min(_LEAST_CACHE, model.context_length)
        needed = model.weight_bytes + tokens * model.bytes_per_token(()) + _SCRATCH_BYTES
        with self._refusing():
            free = self._gpu.free_memory()
        if needed <= 0.98 * free:
            return None
        return (
            f"{model.checkpoint.name} needs {needed / 1e9:.1f} GB with a cache of {tokens} tokens, "
            f"and the GPU has {free / 1e9:.1f} GB free"
        )

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except torch.OutOfMemoryError:
            raise BackendRefusal(
                "the GPU ran out of memory; lower cache_tokens, or use smaller weights"
            ) from None
        except Exception as error:  # the compiler and the driver each fail in their own ways
            cause = " ".join(str(error).split())[-300:]
            raise BackendRefusal(f"its kernels failed with {type(error).__name__}: {cause}") from error
