"""A closed engine has given everything back, whatever still refers to it."""

import gc
import threading

import psutil
import pytest
from support import SMALL

from foredraft import Engine, Sampling
from foredraft.errors import EngineError

LONG = Sampling(0, max_tokens=200, ignore_eos=True)


def held(folder):
    process = psutil.Process()
    files = [file.path for file in process.open_files() if str(folder) in file.path]
    return process.num_threads(), files


def test_threads_and_files_come_back_without_the_garbage_collector(tiny_copy):
    Engine.load(tiny_copy, threads=1).generate("libraries start their own threads", Sampling(max_tokens=1))
    gc.collect()
    before = held(tiny_copy)
    gc.disable()
    try:
        with Engine.load(
            tiny_copy, tiny_copy, threads=3, cache_dir=tiny_copy / "kept", history=True
        ) as engine:
            stream = engine.stream("a" * 80, LONG)
            next(stream), next(stream)
            threads, files = held(tiny_copy)
            assert threads >= before[0] + 2 and files
        threads, files = held(tiny_copy)
    finally:
        gc.enable()
    assert threads <= before[0] and files == before[1]
    with pytest.raises(EngineError, match="closed"):
        list(stream)
    again = Engine.load(tiny_copy, cache_dir=tiny_copy / "kept", threads=1)
    assert again.generate("a" * 80, Sampling(max_tokens=1)).stats.cached_tokens >= 64


def test_memory_comes_back_while_a_stream_survives():
    engine = Engine.load(SMALL, threads=1)
    weights, stream = engine.target.weight_bytes, engine.stream("Once upon a time", LONG)
    next(stream)
    loaded = psutil.Process().memory_info().rss
    engine.close()
    assert loaded - psutil.Process().memory_info().rss > 0.9 * weights


def test_another_thread_may_close_it_and_every_later_call_says_so(engine):
    started, errors = threading.Event(), []

    def read():
        try:
            while True:
                engine.generate("a", Sampling(max_tokens=50, stop_check=lambda ids: started.set()))
        except EngineError as error:
            errors.append(error)

    (reader := threading.Thread(target=read)).start()
    assert started.wait(60)
    engine.close()
    reader.join(60)
    assert len(errors) == 1
    engine.close()
    for call in (engine.generate, engine.stream, engine.score, engine.encode, lambda _: engine.clear_cache()):
        with pytest.raises(EngineError, match="closed"):
            call([5, 6])
