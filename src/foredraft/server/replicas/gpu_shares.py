"""Which GPUs Ray's replicas get. Ray shows a replica only its own GPU, numbered 0."""

import math
import re
from collections.abc import Mapping
from typing import Any

from foredraft.errors import InputError

_GPU_WEIGHTS = (None, "bf16", "q8", "bfloat16", "float16", "float32")


def only_visible(device: str | None, visible: str | None, cluster: str | None) -> str | None:
    """For `cuda:N`, the CUDA_VISIBLE_DEVICES that leaves Ray that GPU alone. `visible` is its value now."""
    if not device or not device.startswith("cuda:"):
        return None
    if not re.fullmatch(r"cuda:[0-9]{1,4}", device):
        raise InputError(f"cannot use device {device!r}: it must be cpu, cuda, cuda:N or mps")
    number = int(device.removeprefix("cuda:"))
    if cluster:
        if number:
            raise InputError(f"a Ray cluster assigns the GPUs itself; use --device cuda, not {device}")
        return None
    if visible is None:
        return str(number)
    listed = [name.strip() for name in visible.split(",") if name.strip()]
    if number >= len(listed):
        raise InputError(f"cannot use device {device!r}: CUDA_VISIBLE_DEVICES lists {len(listed)} GPUs")
    return listed[number]


def gpu_share(arguments: Mapping[str, Any], replicas: int, gpus: float, cluster: str | None) -> float:
    """A replica's `num_gpus`, where Ray has `gpus` free. `arguments` are `Engine.load`'s."""
    device, whole = arguments["device"], math.floor(gpus)
    if str(device).startswith("cuda"):
        if cluster:
            return 1  # a cluster may grow to meet the demand
        if not whole:
            raise InputError(f"cannot use device {device!r}: Ray finds no such GPU on this machine")
    elif (
        device
        or not whole
        or arguments["backend"] == "native"
        or any(arguments[name] not in _GPU_WEIGHTS for name in ("weights", "draft_weights"))
    ):
        return 0
    return (10_000 // math.ceil(replicas / whole)) / 10_000  # Ray counts in ten-thousandths
