"""How much of its speed decoding keeps on two cores while another process takes half of one."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median

import psutil

from benchmarks.common import MEDIUM, PLAIN, Options, Result, Run, encoded, interleave, speed
from foredraft import Engine, Sampling

# The scheduler gives the first about half of a core that is shared. The second asks for just half.
RIVALS = {
    "always busy": "while True: pass",
    "busy for 5 ms in 10": """
import time
while True:
    start = time.process_time()
    while time.process_time() < start + 0.005: pass
    time.sleep(0.005)
""",
}


@contextmanager
def _rival(code: str, cpu: int) -> Iterator[psutil.Process]:
    """A process that is tied to one CPU, and suspended."""
    with subprocess.Popen(
        [sys.executable, "-c", f"print(flush=True)\n{code}"], stdout=subprocess.PIPE
    ) as child:
        try:
            assert child.stdout and child.stdout.readline()
            process = psutil.Process(child.pid)
            process.cpu_affinity([cpu])
            process.suspend()
            yield process
        finally:
            child.kill()


def measure(options: Options, model: str = MEDIUM, tokens: int = 48, repeats: int = 6) -> Result:
    own = psutil.Process()
    allowed = own.cpu_affinity()
    with ExitStack() as stack:
        own.cpu_affinity(allowed[:2])
        stack.callback(own.cpu_affinity, allowed)
        engine = Engine.load(model, weights="q8", threads=2)
        prompt, sampling = min(encoded(engine), key=len), Sampling(0, max_tokens=tokens, ignore_eos=True)
        expected = engine.generate(prompt, sampling, PLAIN).token_ids

        def decode(rival: psutil.Process | None) -> tuple[Run, float]:
            """The run, and the share of a core that the rival had."""
            if rival is None:
                return Run.of(engine.generate(prompt, sampling, PLAIN)), 0
            used, start = sum(rival.cpu_times()[:2]), time.perf_counter()
            rival.resume()
            run, _ = decode(None)
            rival.suspend()
            return run, (sum(rival.cpu_times()[:2]) - used) / (time.perf_counter() - start)

        rivals = {name: stack.enter_context(_rival(code, allowed[1])) for name, code in RIVALS.items()}
        ways = {name: partial(decode, rival) for name, rival in {"alone": None, **rivals}.items()}
        measured = interleave(ways, repeats)
    speeds = {name: speed(run for run, _ in runs) for name, runs in measured.items()}
    return {
        name: {
            "tokens_per_second": round(speeds[name], 1),
            "of_alone": round(speeds[name] / speeds["alone"], 3),
            "rival_share_of_a_core": round(median(share for _, share in runs), 2),
            "same_ids": all(run.token_ids == expected for run, _ in runs),
        }
        for name, runs in measured.items()
    }
