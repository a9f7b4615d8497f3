"""Low-bit GGUF files: our peak memory beside the file's size, and plain decoding beside ik_llama.cpp's."""

import json
import subprocess
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.common import Options, Result, interleave
from benchmarks.peers.worker import open_worker

TYPES = ("Q3_K_M", "Q2_K", "IQ3_S", "IQ3_M", "IQ3_XXS", "IQ2_XXS")  # those in the folder are run
TOKENS, TURNS = 48, 3
FIXED_BYTES = 150e6  # allowed for Python, the tokenizer and the KV cache
# Repacked weights, with and without flash attention and huge pages; and the file as it is.
SETTINGS = ("-rtr 1 -fa 1", "-rtr 1 -fa 0", "-rtr 1 -fa 1 -thp 1", "-rtr 0 -fa 1")


def measure(options: Options) -> Result:
    if options.gguf is None or options.ik_bench is None:
        raise SystemExit("this section needs --gguf and --ik-bench")
    paths = {name: options.gguf / f"1.7B-{name}.gguf" for name in TYPES}
    return {
        name: _race(path, options.ik_bench, options.threads) for name, path in paths.items() if path.exists()
    }


def _race(path: Path, ik_bench: Path, threads: int) -> Result:
    """Both start from an almost empty context."""

    def theirs(setting: str, tokens: int) -> float:
        arguments = f"-t {threads} -p 0 -n {tokens} -r 1 -o json {setting}".split()
        done = subprocess.run([str(ik_bench), "-m", str(path), *arguments], capture_output=True, check=True)
        return float(json.loads(done.stdout[done.stdout.index(b"[") :])[0]["avg_ts"])

    with open_worker({"model": path, "threads": threads}) as worker:
        peaks = []

        def ours() -> float:
            run = worker((["Once"], {"max_tokens": TOKENS + 1, "ignore_eos": True}, {"policy": "off"}))
            peaks.append(run["peak_gb"] * 1e9)
            return TOKENS / run["decode_seconds"]

        trials = {setting: theirs(setting, TOKENS // 3) for setting in SETTINGS}
        best = max(trials, key=trials.__getitem__)
        speeds = interleave({"ours": ours, "ik_llama.cpp": partial(theirs, best, TOKENS)}, TURNS)

    size = path.stat().st_size
    result = {
        "file_gb": size / 1e9,
        "peak_gb": max(peaks) / 1e9,
        "peak_less_fixed_over_file": (max(peaks) - FIXED_BYTES) / size,
        "settings_tried": trials,
        "tokens_per_second": speeds,
        "speedup": median(speeds["ours"]) / median(speeds["ik_llama.cpp"]),
    }
    print(path.name, json.dumps(result), flush=True)
    return result
