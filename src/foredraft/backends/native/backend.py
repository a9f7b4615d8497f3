"""The native back end: our own kernels, on the CPU."""

from collections.abc import Sequence
from dataclasses import astuple

from foredraft.backends.backend import BackendOptions, ExactBackend
from foredraft.backends.hardware import memory_limit
from foredraft.backends.native import _kernels
from foredraft.backends.native.device import NativeDevice
from foredraft.backends.native.identity import describe_files, identity_of
from foredraft.backends.native.kv_cache import KVCache, bytes_per_token, check_cache_format
from foredraft.backends.native.ops import NativeOps
from foredraft.backends.native.packing import check_weight_format, matrix_bytes
from foredraft.backends.native.processor import open_processor
from foredraft.backends.runners.recurrent import RecurrentTarget, StateBudget, state_budget
from foredraft.backends.runners.target import TargetRunner
from foredraft.cache.store import Store
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.weights import Weights
from foredraft.errors import InputError
from foredraft.models.family import ModelConfig


class NativeBackend(ExactBackend):
    name, device_name = "native", "cpu"
    default_formats = "q8", "q6"  # SmolLM2-135M drafts a fifth faster at q6, and as well, unlike at q4

    def __init__(self, options: BackendOptions, store: Store | None = None) -> None:
        super().__init__(options)
        if options.device not in (None, "cpu"):
            raise InputError(
                f'the native back end runs on the CPU; for {options.device!r} use backend "torch"'
            )
        check_weight_format("weights", options.weights)
        check_weight_format("draft_weights", options.draft_weights)
        check_cache_format(options.kv_cache)
        processor = options.processor or open_processor(self.threads)
        self.device, self.isa, self._store = NativeDevice(processor), processor.isa, store

    def memory(self) -> int:
        return memory_limit()

    def matrix_bytes(self, outputs: int, inputs: int, sensitive: bool, weight_format: str) -> int:
        return matrix_bytes(outputs, inputs, sensitive, weight_format)

    def other_bytes(self, config: ModelConfig) -> int:
        return self._state_budget(config).bytes if config.shapes.deltas else 0

    def bytes_per_token(self, config: ModelConfig, captures: int) -> int:
        return bytes_per_token(config, captures)

    def load_model(
        self,
        checkpoint: Checkpoint,
        config: ModelConfig,
        weights: Weights,
        weight_format: str,
        cache_tokens: int,
        captures: Sequence[int],
    ) -> TargetRunner:
        files = describe_files(tensor.path for tensor in weights.tensors.values()) if self._store else []
        arguments = self.device, config, weights, weight_format, cache_tokens, captures
        if config.shapes.deltas:
            target: TargetRunner = RecurrentTarget(self._state_budget(config), *arguments)
        else:
            target = TargetRunner(*arguments)
        assert isinstance(target.cache, KVCache) and isinstance(target.ops, NativeOps)
        target.weight_bytes = target.ops.packer.arena.used
        if self._store:
            settings = checkpoint.config, config.kv_cache, weight_format, tuple(captures)
            target.persist(self._store, identity_of(target, files, self.isa, *settings))
        return target

    def _state_budget(self, config: ModelConfig) -> StateBudget:
        layers = config.shapes.deltas
        state, record = _kernels.GatedDelta(*astuple(layers[0])).layer_floats()
        return state_budget(len(layers) * state, len(layers) * record, self.memory())
