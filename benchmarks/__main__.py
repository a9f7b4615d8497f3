"""python -m benchmarks [SECTION ...]: measures the figures in docs/performance.md."""

import importlib
import json
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.common import Options
from foredraft.backends.hardware import cpu_name
from foredraft.backends.native.processor import open_processor
from foredraft.files.writing import save
from foredraft.jobs.bench.compare import BUNDLED

FORMAT_VERSION = 1
SECTIONS = {
    "passes": ("passes", "measure"),
    "default": ("auto_draft", "measure_serve"),
    "default-worst": ("auto_draft", "measure_worst"),
    "default-small": ("auto_draft", "measure_small"),
    "distilled": ("distilled", "measure"),
    "distilled-1.7b": ("distilled", "measure_sibling"),
    "distilled-granite": ("distilled", "measure_granite"),
    "foreign": ("translation", "measure"),
    "cases": ("cases", "measure"),
    "busy-core": ("busy_core", "measure"),
    "footprint": ("footprint", "measure"),
    "8b": ("footprint", "measure_8b"),
    "accuracy": ("accuracy", "measure"),
    "cache-dir": ("caching", "measure_cache_dir"),
    "kv-cache": ("caching", "measure_kv_cache"),
    "bf16": ("race", "measure_bf16"),
    "q8": ("race", "measure_q8"),
    "release-q8": ("release", "measure_q8"),
    "release-q4": ("release", "measure_q4"),
    "release-q4-k-m": ("release", "measure_q4_k_m"),
    "release-vision": ("release", "measure_vision"),
    "low-bit": ("low_bit", "measure"),
    "ik-llama": ("ik_llama", "measure"),
    "llama-q8": ("llama_cpp", "measure_q8"),
    "llama-q4": ("llama_cpp", "measure_q4"),
    "families": ("families", "measure"),
    "qwen4": ("families", "measure_qwen4"),
    "shortlist-round": ("shortlist", "measure_round"),
    "shortlist-tokens": ("shortlist", "measure_tokens"),
    "edit": ("edits", "measure"),
    "estimate": ("estimate", "measure"),
    "rounds": ("rounds", "measure"),
    "history": ("history", "measure"),
    "recipes": ("recipes", "measure"),
    "heads": ("heads", "measure"),
    "mtp": ("heads", "measure_mtp"),
    "vision": ("vision", "measure"),
    "any-model": ("any_model", "measure"),
    "any-model-memory": ("any_model", "measure_memory"),
    "torch-float32": ("torch_backend", "measure_float32"),
    "torch-bfloat16": ("torch_backend", "measure_bfloat16"),
    "torch-rounding": ("torch_backend", "measure_rounding"),
    "stream": ("server", "measure_stream"),
    "stream-360m": ("server", "measure_small_stream"),
    "neighbours": ("neighbours", "measure"),
    "neighbours-360m": ("neighbours", "measure_sharing"),
    "neighbours-images": ("neighbours", "measure_images"),
    "clients": ("server", "measure_clients"),
}


def main(
    sections: Annotated[
        list[str] | None, typer.Argument(help=f"Default: all of {', '.join(SECTIONS)}.")
    ] = None,
    prompts: Path = BUNDLED,
    out: Annotated[Path, typer.Option(help="A section whose result is already here is skipped.")] = Path(
        "build/benchmarks"
    ),
    threads: int | None = None,
    openvino: Annotated[
        tuple[Path, Path] | None, typer.Option(help="1.7B and 135M, exported with int8 weights.")
    ] = None,
    head: Annotated[Path | None, typer.Option(help="For the heads section: one trained for 360M.")] = None,
    mtp: Annotated[Path | None, typer.Option(help="For the mtp section: one trained for 135M.")] = None,
    drafter: Annotated[
        list[Path] | None,
        typer.Option(help="For a distilled section: one trained for its model. May be repeated."),
    ] = None,
    peers_every: Annotated[int, typer.Option(help="Peers get every nth prompt; 0 for none.")] = 1,
    release: Annotated[Path | None, typer.Option(help="A Python that has another commit installed.")] = None,
    gguf: Annotated[Path | None, typer.Option(help="Has the GGUF files that the docs name.")] = None,
    llama_cpp: Annotated[Path | None, typer.Option(help="Where npm installed node-llama-cpp.")] = None,
    ollama: Annotated[Path | None, typer.Option(help="Ollama's program.")] = None,
    ik_bench: Annotated[Path | None, typer.Option(help="ik_llama.cpp's llama-bench program.")] = None,
    ik_server: Annotated[Path | None, typer.Option(help="ik_llama.cpp's llama-server program.")] = None,
    foreign: Annotated[
        tuple[Path, Path] | None, typer.Option(help="A GGUF vocabulary and a chat template.")
    ] = None,
) -> None:
    if unknown := set(sections or ()) - set(SECTIONS):
        raise typer.BadParameter(f"no section is called {unknown.pop()}")
    processor = open_processor(threads)
    options = Options(
        prompts,
        processor.threads,
        openvino,
        head,
        mtp,
        drafter or [],
        peers_every,
        release,
        gguf,
        llama_cpp,
        ollama,
        ik_bench,
        ik_server,
        foreign,
    )
    setup = {"cpu": cpu_name(), "isa": processor.isa, "threads": processor.threads, "prompts": prompts.name}
    out.mkdir(parents=True, exist_ok=True)
    needs = {"heads": head, "mtp": mtp, "release": release, "llama": llama_cpp, "families": llama_cpp}
    needs |= {
        "distilled": drafter,
        "low": ik_bench,
        "ik": ik_server,
        "release-q4-k-m": release and gguf,
        "foreign": foreign,
        "shortlist-round": release,
    }
    needs["release-vision"] = release and gguf
    possible = [name for name in SECTIONS if needs.get(name, needs.get(name.split("-")[0], True))]
    for section in sections or possible:
        path = out / f"{section}.json"
        if not path.exists():
            module, function = SECTIONS[section]
            # Imported only now: some need PyTorch.
            result = getattr(importlib.import_module(f"benchmarks.{module}"), function)(options)
            save(
                path,
                json.dumps({"format_version": FORMAT_VERSION, "setup": setup, **result}, indent=1).encode(),
            )
        print(f"{path}:\n{path.read_text('utf-8')}", flush=True)


if __name__ == "__main__":
    typer.run(main)
