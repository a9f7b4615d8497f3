import subprocess
import sys

import psutil
import pytest
from support import ROOT, need_program

from foredraft import Engine, Sampling

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="builds for Linux, and reads its affinities")


@pytest.mark.parametrize(
    "flags", [[], pytest.param(["-O1", "-fsanitize=thread"], marks=pytest.mark.slow, id="sanitized thread")]
)
def test_a_slow_thread_and_two_callers(tmp_path, flags):
    sources = ["tests/kernels/check_thread_pool.cpp", "csrc/thread_pool.cpp", "csrc/system/linux.cpp"]
    compiler = [need_program("c++", "a C++ compiler"), "-std=c++20", "-pthread", "-Icsrc", *flags]
    subprocess.run([*compiler, *sources, "-o", tmp_path / "check"], cwd=ROOT, check=True)
    done = subprocess.run([tmp_path / "check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_busy_core_changes_no_logprob_and_ties_down_no_thread(tiny):
    sampling = Sampling(seed=1, max_tokens=200, ignore_eos=True, logprobs=1)
    expected = Engine.load(tiny, threads=1).generate("Once", sampling)
    own = psutil.Process()
    allowed, earlier = own.cpu_affinity(), {thread.id for thread in own.threads()}
    engine = Engine.load(tiny, threads=2)
    with psutil.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            rival.cpu_affinity(allowed[-1:])
            reply = engine.generate("Once", sampling)
        finally:
            rival.kill()
    assert (reply.token_ids, reply.logprobs) == (expected.token_ids, expected.logprobs)
    workers = {thread.id for thread in own.threads()} - earlier
    # A worker's affinity is narrow for the moment that it takes to move.
    assert workers and all(
        any(psutil.Process(worker).cpu_affinity() == allowed for _ in range(10_000)) for worker in workers
    )
