import numpy as np
import psutil
import pytest

from foredraft import Engine, InputError, Sampling
from foredraft.backends.native import _kernels
from foredraft.backends.native.memory import Arena, commit, discard, reserve


@pytest.mark.parametrize("page", [1 << 14, 1 << 16])  # Apple silicon's, and some Arm servers'
def test_discarding_spares_what_shares_a_page_with_the_part(monkeypatch, page):
    monkeypatch.setattr(_kernels, "SYSTEM_PAGE_BYTES", page)
    for start, stop in np.sort(np.random.default_rng(0).integers(0, 5 * page, (20, 2))):
        block = reserve(5 * page, huge_pages=False)
        block[:] = 7
        discard(block[start:stop])
        first, last = -(-start // page) * page, stop // page * page
        assert (block[:first] == 7).all() and (block[max(first, last) :] == 7).all()
        block[:] = 9  # all of it is still usable
        assert (block == 9).all()


def test_memory_takes_room_only_from_being_written_until_it_is_discarded_or_dropped():
    def resident():
        return psutil.Process().memory_info().rss

    size = 64 << 20
    before, block = resident(), reserve(1 << 30, huge_pages=False, committed=False)
    assert not commit(block[:size])[::size].any() and resident() - before < size // 4
    block[:size] = 1
    assert commit(block[: 2 * size])[size - 1] == 1 and resident() - before > size * 3 // 4
    discard(block[:size])
    assert resident() - before < size // 4
    block[:size] = 1
    del block
    assert resident() - before < size // 4


def test_an_arena_hands_out_usable_zeros():
    arena = Arena()
    parts = [arena.take(size) for size in (1, 4097, 3 << 20)]
    assert not any(part.any() for part in parts) and arena.used == sum(part.size for part in parts)


def test_the_kv_cache_is_committed_as_it_fills_and_a_refusal_leaves_the_engine_usable(tiny, monkeypatch):
    def commit_within_limit(part):
        if part.size > room[0]:
            raise MemoryError
        room[0] -= part.size
        real(part)

    room, real, sampling = [1 << 40], _kernels.commit, Sampling(0, max_tokens=4)
    monkeypatch.setattr(_kernels, "commit", commit_within_limit)
    engine = Engine.load(tiny, cache_tokens=1 << 20)
    assert (1 << 40) - room[0] < 32 << 20  # of about 370 MB
    room[0] = 0
    with pytest.raises(InputError, match="out of memory"):
        engine.generate("a" * 400, sampling)
    room[0] = 1 << 20
    reply = engine.generate("a" * 400, sampling)
    monkeypatch.undo()
    assert reply.token_ids == Engine.load(tiny).generate("a" * 400, sampling).token_ids


def test_too_much_is_refused_plainly():
    with pytest.raises(InputError, match="out of memory"):
        reserve(1 << 60)
