"""`Ops` on PyTorch tensors, with weights that can be trained."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch.nn import functional

from foredraft.checkpoints.weights import Tensor
from foredraft.models.ops import Linear
from foredraft.models.rope import Rope


class TorchOps:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.parameters: dict[str, torch.Tensor] = {}  # each under the name of its first tensor
        self.tensors: dict[str, torch.Tensor] = {}  # views of them, as a checkpoint names them

    def linear(
        self, weights: Sequence[Tensor], biases: Sequence[Tensor] = (), *, sensitive: bool = False
    ) -> Linear[torch.Tensor]:
        weight, bias = self._parameter(weights), self._parameter(biases) if biases else None

        def apply(x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
            out = functional.linear(x, weight, bias)
            return out if residual is None else out + residual

        return apply

    def rms_norm(self, weight: Tensor, epsilon: float) -> Callable[[torch.Tensor], torch.Tensor]:
        scale = self._parameter([weight])
        return lambda x: functional.rms_norm(
            x.reshape(len(x), -1, len(scale)), scale.shape, scale, epsilon
        ).flatten(1)

    def split(self, x: torch.Tensor, widths: Sequence[int]) -> Sequence[torch.Tensor]:
        return torch.split(x, list(widths), -1)

    def concat(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat(list(parts), -1)

    def swiglu(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        return functional.silu(gate) * up

    def _parameter(self, tensors: Sequence[Tensor]) -> torch.Tensor:
        whole = np.concatenate([tensor.mapped().astype(np.float32) for tensor in tensors])
        parameter = self.parameters[tensors[0].name] = torch.from_numpy(whole).to(self._device)
        parts = torch.split(parameter.detach(), [tensor.shape[0] for tensor in tensors])
        self.tensors |= {tensor.name: part for tensor, part in zip(tensors, parts, strict=True)}
        return parameter


def rotate(x: torch.Tensor, positions: torch.Tensor, rope: Rope) -> torch.Tensor:
    """x is [heads, rows, head_dim]."""
    angles = positions[:, None] * torch.tensor(rope.frequencies, device=x.device)
    cos, sin = angles.cos() * rope.amplitude, angles.sin() * rope.amplitude
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
