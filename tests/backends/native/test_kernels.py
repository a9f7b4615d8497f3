"""One linear layer in every format, against NumPy on the weights that the gguf package decodes."""

import numpy as np
import pytest
from support.blocks import check_held_as_it_is, layer, random_blocks

from foredraft.backends.native import _kernels
from foredraft.checkpoints.tensor import BLOCK_TYPES, PACKED_BITS, LoadedTensor
from foredraft.errors import InputError


@pytest.mark.parametrize("dtype", BLOCK_TYPES)
def test_block_types_are_held_as_they_are(dtype, isa):
    check_held_as_it_is(random_blocks(dtype, 45))


@pytest.mark.parametrize("dtype", BLOCK_TYPES)
def test_a_block_type_takes_about_its_own_size(dtype):
    packed = _kernels.Matrix.bytes_for(64, 512, _kernels.format_of(_kernels.Dtype[dtype.lower()]))
    assert 8 * packed / (64 * 512) == PACKED_BITS[dtype]
    limit = 1 if dtype.endswith("_K") else 1.23 if dtype in ("IQ3_S", "TQ1_0") else 1.17
    assert packed <= limit * random_blocks(dtype, 64).stored_bytes


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_floats_are_held_as_they_are(dtype, isa):
    weights = np.random.default_rng(0).normal(size=(45, 70)).astype(dtype)
    assert np.array_equal(layer([LoadedTensor.of("w", weights)])(np.eye(70)).T, weights)


def test_a_layer_may_mix_types():
    tensors = [random_blocks("Q4_K", 40), random_blocks("Q4_K", 8), random_blocks("Q6_K", 24)]
    tensors += [random_blocks("IQ2_XXS", 33), random_blocks("IQ3_XXS", 7), random_blocks("Q2_K", 70)]
    x = np.random.default_rng(0).normal(size=(200, 512))
    assert np.array_equal(layer(tensors, threads=3)(x), np.hstack([layer([t])(x) for t in tensors]))


@pytest.mark.parametrize("dtype", [dtype for dtype in BLOCK_TYPES if dtype != "NVFP4"])  # which has no NaN
def test_a_damaged_scale_is_named(dtype):
    tensor = random_blocks(dtype, 45)
    tensor.values[44] = 0xFF
    with pytest.raises(InputError, match="w holds NaN"):
        layer([tensor])
