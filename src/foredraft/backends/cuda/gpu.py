"""The GPU, and how kernels are started on it: one at a time, or a pass's all at once as a CUDA graph."""

import gc
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from foredraft.backends.hardware import LEAST_COMPUTE_CAPABILITY
from foredraft.decoding.protocols import MAX_PASS_ROWS
from foredraft.errors import BackendRefusal, InputError

_CAPTURING = threading.Lock()  # waiting for the whole GPU or freeing its memory would spoil a capture


@dataclass(frozen=True)
class Tuning:
    """The kernels' settings, none of them tuned. Some change how sums round, but for all rows alike."""

    programs: int  # that keep the GPU busy. Products and attention are split until they have about so many.
    stages: int = 4  # of a product's pipeline
    tile: int = 64  # positions that attention takes at a time, where heads are small enough
    buckets: tuple[int, ...] = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 384, MAX_PASS_ROWS)  # rows in a graph


class Gpu:
    def __init__(self, device: torch.device, isa: str, tuning: Tuning) -> None:
        self.device, self.isa, self.tuning = device, isa, tuning
        self.uses_graphs = True

    def free_memory(self) -> int:
        unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + unused

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def upload(self, numbers: Sequence[int] | NDArray[np.int64]) -> torch.Tensor:
        return torch.from_numpy(np.array(numbers, np.int64)).to(self.device, non_blocking=True)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        """Starts a kernel. The compiler may not fuse arithmetic, since it might differ by tile of rows."""
        with torch.cuda.device(self.device):
            kernel[grid](*arguments, enable_fp_fusion=False, **options)

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        """Returns what replays the kernels that `run` launches. Their scratch memory serves every graph."""
        run()  # compiles, which must not happen during a capture
        graph, (pool, stream) = torch.cuda.CUDAGraph(), self._capturing
        # Another thread may be running another model meanwhile.
        capturing = torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local")
        with _CAPTURING, torch.cuda.device(self.device), capturing:
            run()
        return graph.replay

    def release_unused_memory(self) -> None:
        with _CAPTURING:
            gc.collect()
            torch.cuda.empty_cache()

    @cached_property
    def _capturing(self) -> tuple[Any, torch.cuda.Stream]:
        return torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.device)


def open_gpu(name: str | None) -> Gpu:
    if not (named := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name or "cuda")):
        raise InputError(f"the cuda back end runs on cuda or cuda:N, not on device {name!r}")
    if not torch.version.cuda:
        raise BackendRefusal(
            f"PyTorch {torch.__version__} was built without CUDA; install a build that has it"
        )
    if not torch.cuda.is_available():
        raise BackendRefusal(f"PyTorch finds no GPU that this driver runs with CUDA {torch.version.cuda}")
    index, count = int(named[1]) if named[1] else torch.cuda.current_device(), torch.cuda.device_count()
    if index >= count:
        raise InputError(f"cannot use device {name!r}: PyTorch finds {count} GPUs, numbered from 0")
    card = torch.cuda.get_device_properties(index)
    if (capability := card.major + card.minor / 10) < LEAST_COMPUTE_CAPABILITY:
        raise BackendRefusal(
            f"the {card.name} has compute capability {capability}, and {LEAST_COMPUTE_CAPABILITY} is needed"
        )
    return Gpu(
        torch.device("cuda", index), f"sm_{card.major}{card.minor}", Tuning(2 * card.multi_processor_count)
    )
