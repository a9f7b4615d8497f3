"""One linear layer in every format, against NumPy on the weights that the gguf package decodes."""

import gguf
import numpy as np
import pytest

from foredraft.backends.device import compile_rowwise
from foredraft.backends.native.device import NativeDevice
from foredraft.backends.native.packing import AS_STORED
from foredraft.backends.native.processor import open_processor
from foredraft.checkpoints.tensor import BLOCK_TYPES, LoadedTensor
from foredraft.errors import InputError

# Where each type's f16 factors lie in a block. Any other byte may have any value.
FACTORS = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,), "MXFP4": ()}


def random_blocks(dtype, outputs, inputs=512):
    random = np.random.default_rng(outputs)
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]]
    blocks = random.integers(256, size=(outputs * inputs // weights, size), dtype=np.uint8)
    for at in FACTORS.get(dtype, (0,)):
        blocks[:, at : at + 2] = random.normal(0, 0.01, (len(blocks), 1)).astype(np.float16).view(np.uint8)
    if dtype == "MXFP4":
        blocks[:, 0] = random.integers(115, 125, len(blocks))
    return LoadedTensor("w", "file", 0, dtype, (outputs, inputs), blocks.reshape(outputs, -1))


def layer(tensors, weights=AS_STORED, threads=1):
    device = NativeDevice(open_processor(threads))
    return compile_rowwise(device, device.ops(weights).linear(tensors), tensors[0].shape[1])


@pytest.mark.parametrize("dtype", BLOCK_TYPES)
def test_block_types_are_held_as_they_are(dtype, isa):
    tensor = random_blocks(dtype, 45)
    expected, apply = tensor.read(), layer([tensor])
    # A row with one input is rounded exactly, so it reads a column back. Scales are rounded to f16.
    largest = np.abs(expected).reshape(45, -1, 32).max(-1).repeat(32, 1)
    assert (np.abs(apply(np.eye(512, dtype=np.float32)).T - expected) <= 0.002 * largest).all()

    random = np.random.default_rng(0)
    x = np.concatenate([random.normal(size=(5, 512)), random.choice([-1, 1], (2, 512)), np.ones((1, 512))])
    together = apply(x).copy()
    assert (np.linalg.norm(together - x @ expected.T, axis=1) < 0.03 * np.linalg.norm(expected)).all()
    assert np.array_equal(together, [apply(row[None])[0].copy() for row in x])


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_floats_are_held_as_they_are(dtype, isa):
    weights = np.random.default_rng(0).normal(size=(45, 70)).astype(dtype)
    assert np.array_equal(layer([LoadedTensor.of("w", weights)])(np.eye(70)).T, weights)


def test_a_layer_may_mix_types():
    tensors = [random_blocks("Q4_K", 40), random_blocks("Q4_K", 8), random_blocks("Q6_K", 24)]
    x = np.random.default_rng(0).normal(size=(200, 512))
    assert np.array_equal(layer(tensors, threads=3)(x), np.hstack([layer([t])(x) for t in tensors]))


@pytest.mark.parametrize("dtype", BLOCK_TYPES)
def test_a_damaged_scale_is_named(dtype):
    tensor = random_blocks(dtype, 45)
    tensor.values[44] = 0xFF
    with pytest.raises(InputError, match="w holds NaN"):
        layer([tensor])
