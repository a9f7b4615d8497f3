"""The native attention and its KV cache, against attention written out in NumPy."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from foredraft.backends.batch import Batch
from foredraft.backends.native.kv_cache import KVCache, bytes_per_token
from foredraft.backends.native.ops import Recording
from foredraft.backends.native.processor import open_processor
from foredraft.cache.paged import Paged
from foredraft.checkpoints.weights import LoadedTensor
from foredraft.decoding.protocols import Rows
from foredraft.models.family import NO_ATTENTION, AttentionSpec
from foredraft.models.rope import Rope

SPEC = AttentionSpec(4, 2, 16, Rope(tuple(100 ** -(np.arange(8) / 8)), 1.0, 4096), 4096, 0.25)


def config_of(*specs, kv_cache="f16"):
    return SimpleNamespace(attention=specs, hidden_size=8, context_length=4096, kv_cache=kv_cache)


def projections(rows, spec=SPEC, seed=0):
    generator = np.random.default_rng(seed)
    widths = np.array([spec.heads, spec.kv_heads, spec.kv_heads]) * spec.head_dim
    return [generator.standard_normal((rows, width), np.float32) for width in widths]


def run(cache, batch, record, *arrays, threads=1):
    recording = Recording(open_processor(threads), 512)
    inputs = [recording.new_value(array.shape[1]) for array in arrays]
    out = record(*inputs)
    for value, array in zip(inputs, arrays, strict=True):
        value.buffer[: len(array)] = array
    cache.commit_through(cache.pages - 1)
    recording.run(batch)
    return out.buffer[: len(batch.tokens)].copy() if out else None


def opened(cache, slots):
    model = Paged(cache)
    sequence = model.open([])
    assert model.reserve(sequence, slots)
    return model, sequence


def rotated(x, positions, spec):
    first, second = np.split(x.reshape(len(x), -1, spec.head_dim).astype(np.float64), 2, -1)
    angles = np.multiply.outer(positions, spec.rope.frequencies)[:, None]
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def reference(spec, queries, positions, keys, values, visible, sinks=-np.inf):
    sharing = spec.heads // spec.kv_heads
    keys = rotated(keys, np.arange(len(keys)), spec).repeat(sharing, 1)
    values = values.reshape(len(values), -1, spec.head_dim).repeat(sharing, 1)
    scores = np.einsum("qhd,khd->qhk", rotated(queries, positions, spec), keys) * spec.scale
    weights = np.exp(scores) * visible[:, None]
    weights /= (weights.sum(-1) + np.exp(sinks))[..., None]
    return np.einsum("qhk,khd->qhd", weights, values).reshape(len(queries), -1)


def test_a_layer_with_sinks_reads_the_keys_of_its_source_and_takes_no_memory():
    reader = replace(SPEC, source=1, window=9)
    config = config_of(NO_ATTENTION, SPEC, reader)
    assert bytes_per_token(config) == bytes_per_token(config_of(SPEC))
    cache, sinks = KVCache(config, 4, 0), np.array([-1, 0, 2, 5], np.float32)
    q, k, v = projections(50)

    def record(q, k, v):
        cache.store(1, k, v)
        return cache.attend(2, q, None, None, LoadedTensor.of("sinks", sinks, None))

    got = run(cache, Batch([Rows.chain(opened(cache, 50)[1], [0] * 50)]), record, q, k, v)
    behind = np.subtract.outer(np.arange(50), np.arange(50))
    want = reference(reader, q, np.arange(50), k, v, (behind >= 0) & (behind < 9), sinks)
    assert np.allclose(got, want, atol=3e-3)


@pytest.mark.parametrize("causal", [False, True])
def test_a_block_sees_itself_and_a_window_that_ends_at_its_first_row(causal):
    spec = replace(SPEC, window=7, causal=causal)
    cache = KVCache(config_of(spec), 4, 0)
    (model, sequence), (q, k, v) = opened(cache, 38), projections(38)
    run(cache, Batch([Rows.chain(sequence, [0] * 30)]), lambda *kv: cache.store(0, *kv), k[:30], v[:30])
    model.keep(sequence, range(30))
    block = Batch([Rows.chain(sequence, [0] * 8)], "block")
    got = run(cache, block, lambda *qkv: cache.attend(0, *qkv), q[30:], k[30:], v[30:], threads=3)
    positions, slots = np.arange(30, 38), np.arange(38)
    visible = (slots >= 24) & ((slots <= positions[:, None]) | (not causal))
    assert np.allclose(got, reference(spec, q[30:], positions, k, v, visible), atol=3e-3)


def test_another_model_peeks_at_the_cache_from_one_position():
    cache, spec = KVCache(config_of(NO_ATTENTION, SPEC), 4, 0), replace(SPEC, heads=6, source=1, window=11)
    (model, sequence), (_, k, v) = opened(cache, 32), projections(32)
    run(cache, Batch([Rows.chain(sequence, [0] * 32)]), lambda *kv: cache.store(1, *kv), k, v)
    model.keep(sequence, range(32))
    borrowed, q = KVCache(config_of(spec), 1, 0, cache), projections(3, spec)[0]
    batch = Batch([Rows(sequence, [0] * 3, [-1] * 3, ())], "peek")
    got = run(borrowed, batch, lambda q: borrowed.attend(0, q, None, None), q)
    assert np.allclose(got, reference(spec, q, np.full(3, 32), k, v, np.arange(32)[None] >= 22), atol=3e-3)
    assert not sequence.pending


@pytest.mark.parametrize("seed", range(12))
def test_a_node_has_the_same_bits_in_a_tree_on_any_threads_and_decoded_alone(seed):
    """The trees straddle the ends of segments, where a node's slot and position fall in different ones."""
    generator, form = np.random.default_rng(seed), ("f16", "q8")[seed % 2]
    kv_heads, sharing, head_dim, window, trunk = (
        int(generator.choice(choices))
        for choices in ([1, 2], [1, 3, 8], [16, 40, 64], [5, 300, 4096], [250, 505, 512, 761])
    )
    rope = Rope(tuple(100 ** -np.linspace(0, 1, head_dim // 2)), 1.0, 4096)
    spec = AttentionSpec(kv_heads * sharing, kv_heads, head_dim, rope, window, head_dim**-0.5)
    parents = [int(generator.integers(max(node - 4, -1), node)) for node in range(40)]
    arrays = projections(trunk + 40, spec, seed)
    cache = KVCache(config_of(spec, kv_cache=form), 64, 0)
    (model, sequence), (_, alone) = opened(cache, trunk + 40), opened(cache, 32 * 64)

    def attend(rows, indices, threads):
        inputs = (array[indices] for array in arrays)
        return run(cache, Batch([rows]), lambda *qkv: cache.attend(0, *qkv), *inputs, threads=threads)

    def prefill(sequence, indices, size, threads):
        outputs = []
        for piece in np.array_split(indices, -(-len(indices) // size)):
            outputs.append(attend(Rows.chain(sequence, [0] * len(piece)), piece, threads))
            model.keep(sequence, range(len(piece)))
        return np.concatenate(outputs)

    alone.pages = alone.pages[32:]
    prompt = prefill(sequence, np.arange(trunk), 500, 1)
    assert np.array_equal(prompt, prefill(alone, np.arange(trunk), 100, 5))
    trees = []
    for threads in (1, 2, 16):
        model.keep(sequence, [])
        trees.append(attend(Rows(sequence, [0] * 40, parents, ()), trunk + np.arange(40), threads))
    assert all(np.array_equal(trees[0], tree) for tree in trees)
    path = [39]
    while parents[path[0]] >= 0:
        path.insert(0, parents[path[0]])
    assert np.array_equal(trees[0][path], prefill(alone, trunk + np.array(path), 1, 3))
    model.keep(sequence, path)
    last = prefill(sequence, [0], 1, 1)
    assert np.array_equal(last, prefill(alone, [0], 1, 16))

    q, k, v = (array[[*range(trunk), *(trunk + np.array(path)), 0]] for array in arrays)
    visible = np.arange(len(k))[None] >= len(k) - window
    want = reference(spec, q[-1:], np.array([len(k) - 1]), k, v, visible)
    assert np.linalg.norm(last - want) < {"f16": 2e-3, "q8": 2e-2}[form] * np.linalg.norm(want)


@pytest.mark.parametrize("form", ["f16", "q8"])
def test_a_node_that_overflows_does_not_reach_its_siblings(form):
    cache = KVCache(config_of(SPEC, kv_cache=form), 1, 0)
    model, sequence = opened(cache, 32)
    arrays = projections(3)

    def attend(parents):
        model.keep(sequence, [])
        batch = Batch([Rows(sequence, [0] * 3, parents, ())])
        return run(cache, batch, lambda *qkv: cache.attend(0, *qkv), *arrays)[[0, 2]]

    clean = attend([-1, 0, 0])
    for fault in (np.nan, np.inf):
        for array in arrays:
            array[1] = fault
        assert np.array_equal(attend([-1, 0, 0]), clean)
