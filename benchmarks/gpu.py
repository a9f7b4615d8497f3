"""Checks, tunes and times the cuda back end: python -m benchmarks.gpu [--layers N] [--folder FOLDER]

It needs an NVIDIA GPU, `foredraft[cuda,torch]`, and 11 GB of disk for made weights in Qwen3-4B's shape. It
uses no network. With fewer layers, it fits a GPU of less than 12 GB.
"""

import argparse
import gc
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import gguf
import numpy as np
import tokenizers
import torch
import transformers
import triton

import foredraft
from foredraft import Drafter, Engine, Guess, InputError, Sampling, Speculation
from foredraft.backends.cuda import gpu
from foredraft.backends.cuda.formats import BF16, TYPES
from foredraft.decoding.protocols import Rows

QWEN3_4B = {
    "vocab_size": 151936, "hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36,
    "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40960,
    "tie_word_embeddings": True, "bos_token_id": 0, "eos_token_id": 0,
}  # fmt: skip
PLAIN = Speculation("off")


@dataclass(frozen=True)
class Sizes:
    prompt: int = 256
    reply: int = 128
    repeats: int = 15  # of a timed pass
    read_bytes: int = 1 << 30


class Informed(Drafter):
    """No drafter agrees with made weights. This one knows the replies, and offers a decoy beside each."""

    name = "informed"

    def __init__(self) -> None:
        self.replies: dict[int, list[int]] = {}  # by the prompt's length

    def propose(self, frontier: Any) -> list[Guess]:
        rights = [
            self.replies[tree.request.stats.prompt_tokens][len(tree.request.output) + node.depth]
            for tree, nodes in frontier
            for node in nodes
        ]
        return [Guess([right ^ 1, right], [0.5, 0.4] if right % 3 == 0 else [0.1, 0.8]) for right in rights]


def make_bf16(folder: Path, shape: dict[str, Any], device: torch.device) -> Any:
    """Returns transformers' model."""
    torch.manual_seed(0)
    with device:
        config = transformers.Qwen3Config(**shape)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(folder, max_shard_size="2GB")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(_tokens(shape))}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return model


def make_q4_k(path: Path, model: Any, shape: dict[str, Any]) -> None:
    writer, random = gguf.GGUFWriter(path, "qwen3"), np.random.default_rng(0)
    writer.add_context_length(shape["max_position_embeddings"])
    writer.add_embedding_length(shape["hidden_size"])
    writer.add_block_count(shape["num_hidden_layers"])
    writer.add_feed_forward_length(shape["intermediate_size"])
    writer.add_head_count(shape["num_attention_heads"])
    writer.add_head_count_kv(shape["num_key_value_heads"])
    writer.add_key_length(shape["head_dim"])
    writer.add_value_length(shape["head_dim"])
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(_tokens(shape))
    writer.add_token_types([1] * shape["vocab_size"])
    writer.add_eos_token_id(0)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, shape["num_hidden_layers"])
    for name, weight in model.named_parameters():
        name = names.get_name(name, try_suffixes=(".weight",))
        if weight.ndim == 1:
            writer.add_tensor(name, np.ones(len(weight), np.float32))
            continue
        blocks = random.integers(0, 256, (len(weight), weight.shape[1] // 256, 144), np.uint8)
        blocks[..., :4] = np.array([7e-5, 7.5 * 7e-5], np.float16).view(
            np.uint8
        )  # centred, with a spread of 0.02
        writer.add_tensor(name, blocks.reshape(len(weight), -1), raw_dtype=gguf.GGMLQuantizationType.Q4_K)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tokens(shape: dict[str, Any]) -> list[str]:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    return [*alphabet, *(f"t{token}" for token in range(len(alphabet), shape["vocab_size"]))]


def seconds(work: Callable[[], object], repeats: int) -> float:
    """The median, after a warm-up. `work` must wait for the GPU."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return median(times[1:])


def transformers_speed(model: Any, prompt: list[int], tokens: int) -> float:
    ids = torch.tensor([prompt], device=model.device)

    def generate(count: int) -> float:
        options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        return seconds(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **options).cpu(), 1)

    return (tokens - 1) / (generate(tokens) - generate(1))


@contextmanager
def loaded(model: Path, tuning: gpu.Tuning, draft: Drafter | None = None) -> Iterator[Engine]:
    card = gpu.open_gpu(None)
    card.tuning = tuning
    with patch.object(gpu, "open_gpu", lambda name: card):
        engine = Engine.load(model, draft, "cuda", cache_tokens=4096)
    with engine:
        yield engine


def pass_seconds(engine: Engine, prompt: list[int], sizes: Sizes) -> tuple[float, float]:
    """Of one row and of a tree of 16, from the call until the best ids are on the host."""
    engine.generate([*prompt, 0], Sampling(max_tokens=1), PLAIN)
    target, sequence = engine.target, engine.target.open(prompt)
    target.reserve(sequence, len(prompt) + 16)

    def verify(rows: int) -> None:
        parents = [-1, *(row // 2 for row in range(rows - 1))]
        target.extend([Rows(sequence, range(rows), parents, range(rows))]).top([0], 1)
        target.keep(sequence, [])

    one, sixteen = (seconds(lambda rows=rows: verify(rows), sizes.repeats) for rows in (1, 16))
    target.release(sequence)
    return one, sixteen


def tune(model: Path, usual: gpu.Tuning, prompt: list[int], sizes: Sizes) -> gpu.Tuning:
    """Tries a few values of one setting at a time."""
    times: dict[gpu.Tuning, float] = {}
    best = usual
    for name, values in {"programs": (usual.programs // 2, 2 * usual.programs), "stages": (3, 6)}.items():
        for tuning in (best, *(replace(best, **{name: value}) for value in values)):
            if tuning in times:
                continue
            label = f"  programs {tuning.programs}, stages {tuning.stages}:"
            try:
                with loaded(model, replace(tuning, buckets=(1, 16))) as engine:
                    one, sixteen = pass_seconds(engine, prompt, sizes)
            except InputError as error:
                print(label, error)
                continue
            times[tuning] = one + sixteen
            print(label, f"{1e3 * one:.2f} ms for a row, {1e3 * sixteen:.2f} for 16")
        best = min(times, key=times.__getitem__, default=usual)
    return best


def is_exact(engine: Engine, drafter: Informed, prompt: list[int], tokens: int) -> bool:
    """Whether drafted and batched replies have the ids of plain ones, greedy and seeded."""
    prompts, same = [prompt[:length] for length in (1, len(prompt) // 4, len(prompt) - 2)], []
    for temperature in (0, 0.8):
        sampling = Sampling(temperature, top_p=0.95, seed=1, max_tokens=tokens, ignore_eos=True)
        plain = [engine.generate(own, sampling, PLAIN).token_ids for own in prompts]
        drafter.replies = dict(zip(map(len, prompts), plain, strict=True))
        for speculation in (PLAIN, Speculation("fixed", depth=4, width=2), Speculation()):
            engine.clear_cache()
            replies = engine.generate_batch(prompts, sampling, speculation)
            same.append([reply.token_ids for reply in replies] == plain)
            accepted = sum(reply.stats.accepted for reply in replies)
            verdict = "the same ids" if same[-1] else "DIFFERENT IDS"
            print(
                f"  temperature {temperature}, policy {speculation.policy}: {verdict}, {accepted} from drafts"
            )
    return all(same)


def speeds(engine: Engine, prompt: list[int], sizes: Sizes) -> dict[str, float]:
    def run(temperature: float) -> Any:
        engine.clear_cache()
        sampling = Sampling(temperature, max_tokens=sizes.reply, ignore_eos=True)
        return engine.generate(prompt, sampling, PLAIN).stats

    sampled, greedy, (one, sixteen) = run(0.8), run(0), pass_seconds(engine, prompt, sizes)
    return {
        "tokens a second": greedy.tokens_per_second,
        "sampled tokens a second": sampled.tokens_per_second,
        "prompt tokens a second": len(prompt) / greedy.first_token_seconds,
        "16 rows / 1 row": sixteen / one,
    }


def run_all(folder: Path, shape: dict[str, Any], sizes: Sizes) -> bool:
    card, prompt = gpu.open_gpu(None), np.random.default_rng(0).integers(0, 256, sizes.prompt).tolist()
    name = torch.cuda.get_device_name(card.device) if card.device.type == "cuda" else "no GPU"
    print(
        name, card.isa, *(f"{x.__name__} {x.__version__}" for x in (foredraft, torch, triton, transformers))
    )
    block = torch.zeros(sizes.read_bytes // 4, device=card.device)
    bandwidth = sizes.read_bytes / seconds(lambda block=block: block.sum().item(), sizes.repeats)
    model = make_bf16(folder, shape, card.device)
    make_q4_k(folder / "q4_k.gguf", model, shape)
    theirs = transformers_speed(model, prompt, sizes.reply)
    matrices = [tuple(weight.shape) for weight in model.parameters() if weight.ndim == 2]
    print(
        f"A sum reads {bandwidth / 1e9:.0f} GB/s. transformers decodes {theirs:.1f} tokens a second in bf16."
    )
    del model, block
    gc.collect()
    torch.cuda.empty_cache()

    exact = True
    for label, path, form in (("bf16", folder, BF16), ("Q4_K", folder / "q4_k.gguf", TYPES["Q4_K"][0])):
        print(f"{label}: tuning")
        best, read = tune(path, card.tuning, prompt, sizes), sum(form.bytes_for(*x) for x in matrices)
        for tuning in dict.fromkeys([card.tuning, best]):
            print(f"{label}, {'as shipped' if tuning == card.tuning else 'tuned'}: {tuning}")
            start = time.perf_counter()
            with loaded(path, tuning, drafter := Informed()) as engine:
                print(f"  loaded, compiled and passed its check in {time.perf_counter() - start:.0f} s")
                exact &= is_exact(engine, drafter, prompt, sizes.reply)
                found = speeds(engine, prompt, sizes)
            speed = found["tokens a second"]
            found |= {"share of bandwidth": speed * read / bandwidth, "/ transformers": speed / theirs}
            print(" ", json.dumps({key: round(value, 2) for key, value in found.items()}))
    print("Every reply was exact." if exact else "SOME REPLIES WERE NOT EXACT.")
    return exact


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, choices=range(1, 37), default=36, metavar="N")
    parser.add_argument("--folder", help="where the weights are kept while it runs")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    try:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            return (
                0 if run_all(Path(folder), QWEN3_4B | {"num_hidden_layers": arguments.layers}, Sizes()) else 1
            )
    except (InputError, OSError) as error:
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
