"""Damages GGUF files and loads them. It is run as a program, so that its memory can be capped.

Its arguments are a seed, a count, a scratch file, and the files as JSON: [[model, head or null], ...].
It prints a line of JSON for each try. The line begins before the try does, so that a crash shows its cause.
"""

import json
import math
import random
import struct
import sys
import time
import warnings
from pathlib import Path

import gguf

from foredraft import Engine, InputError, Sampling

NUMBERS = [0, 1, 2, 3, 7, 31, 33, 255, 4097, 2**16, 2**24, 2**31 - 1, 2**31, 2**32 - 1]
FLOATS = [0.0, -1.0, 1e-45, 1e-9, 0.5, 1.0, 3.0, 1e9, 3e38, float("inf"), float("nan")]
TEXTS = [
    "",
    "default",
    "none",
    "yarn",
    "longrope",
    "llama",
    "gpt2",
    "gemma4",
    "qwen35",
    "dflash",
    "a\nb",
    "{{",
]
OTHER_KEYS = [
    "expert_count", "expert_used_count", "nextn_predict_layers", "rope.dimension_count", "rope.scaling.type",
    "rope.scaling.factor", "rope.scaling.original_context_length", "attention.sliding_window",
    "attention.sliding_window_pattern", "attention.recurrent_layers", "attention.shared_kv_layers",
]  # fmt: skip
OTHER_TENSORS = ["rope_freqs.weight", "d2t", "blk.0.attn_qkv.weight", "blk.0.ffn_gate_up_exps.weight"]


def text(value):
    return struct.pack("<Q", len(value.encode())) + value.encode()


def any_value(draw):
    """A type's number and a value of it."""
    count, number = draw.choice([0, 1, 2, 4, 5]), draw.choice(NUMBERS)
    return draw.choice([
        struct.pack("<II", 4, number), struct.pack("<II", 4, draw.randrange(12)),
        struct.pack("<Ii", 5, -1 - number % 3), struct.pack("<IQ", 10, number << 32),
        struct.pack("<If", 6, draw.choice(FLOATS)), struct.pack("<I?", 7, number % 2),
        struct.pack("<I", 8) + text(draw.choice(TEXTS)),
        struct.pack(f"<IIQ{count}I", 9, 4, count, *draw.choices(NUMBERS[:6], k=count)),
        struct.pack(f"<IIQ{count}?", 9, 7, count, *draw.choices([0, 1], k=count)),
        struct.pack(f"<IIQ{count}f", 9, 6, count, *draw.choices(FLOATS, k=count)),
        struct.pack("<IIQ", 9, 8, count) + text("a") * count,
    ])  # fmt: skip


class Original:
    """A file in pieces, as the gguf package parts it."""

    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        fields = {key: field.parts for key, field in reader.fields.items() if not key.startswith("GGUF.")}
        self.keys = {key: b"".join(part.tobytes() for part in parts[2:]) for key, parts in fields.items()}
        self.architecture = reader.fields["general.architecture"].contents()
        self.tensors = [
            (x.name, x.shape.tolist(), int(x.tensor_type), int(x.data_offset - reader.data_offset))
            for x in reader.tensors
        ]
        self.data = Path(path).read_bytes()[reader.data_offset :]

    def damaged(self, draw):
        """Its bytes, and what was done to them."""
        keys, tensors, done = dict(self.keys), list(self.tensors), []
        for how in draw.choices(
            ["value", "number", "key", "tensor", "bytes"], [5, 5, 2, 4, 3], k=draw.choice([1, 1, 2])
        ):
            key, place = draw.choice(list(keys)), draw.randrange(len(tensors))
            if how == "key" and draw.random() < 0.5:
                del keys[key]
            elif how in ("key", "value"):
                key = key if how == "value" else f"{self.architecture}.{draw.choice(OTHER_KEYS)}"
                keys[key] = any_value(draw)
            elif how == "number":  # of the same type, or an array's last item
                is_float = keys[key][0] == 6
                packed = (
                    struct.pack("<f", draw.choice(FLOATS))
                    if is_float
                    else struct.pack("<I", draw.choice(NUMBERS))
                )
                keys[key] = keys[key][:-4] + packed
            elif how == "tensor":
                key = tensors[place] = self._damaged_entry(draw, *tensors[place])
            done.append([how, key, keys.get(key, b"")[:24].hex() if isinstance(key, str) else ""])
        header = bytearray(struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(keys)))
        header += b"".join(text(key) + value for key, value in keys.items())
        for name, shape, kind, offset in tensors:
            header += text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)
        if any(how == "bytes" for how, *_ in done):  # counts and lengths too; the middle is mostly tokens
            at = draw.choice([draw.randrange(1200), draw.randrange(len(header)), -draw.randrange(1, 900)])
            header[at] = draw.choice([0, 1, 8, 9, 127, 255, header[at] ^ 1 << draw.randrange(8)])
        return header + bytes(-len(header) % 32) + self.data, done

    def _damaged_entry(self, draw, name, shape, kind, offset):
        """Most of these keep the tensor's size, so that they pass the checks on offsets."""
        other = draw.choice(self.tensors)[0]
        names = [f"mtp.layers.0.{name}", name.replace("blk.0", "blk.9"), other.replace("blk.0", "blk.1")]
        shapes = [shape[::-1], [math.prod(shape)], [*shape, 1], [1, *shape]]
        return draw.choice(
            [
                *((renamed, shape, kind, offset) for renamed in [*names, draw.choice(OTHER_TENSORS)]),
                *((name, reshaped, kind, offset) for reshaped in shapes),
                (name, [draw.choice(NUMBERS) for _ in shape], kind, offset),
                (name, [2 * shape[0], *shape[1:]], gguf.GGMLQuantizationType.F16, offset),
                (name, shape, gguf.GGMLQuantizationType.I32, offset),
                (name, shape, draw.randrange(42), offset),
                (name, shape, kind, draw.choice(NUMBERS)),
            ]
        )


def attempt(model, head):
    stage = "load"
    try:
        with Engine.load(model, head, threads=1, cache_tokens=64) as engine:
            stage = "reply"
            engine.generate("a b", Sampling(0, max_tokens=3))
    except InputError as error:
        return stage, str(error)
    except Exception as error:
        return "crash", repr(error)
    return "done", ""


def main(seed, count, scratch, files):
    warnings.simplefilter("ignore")
    originals = [(model, head, Original(head or model)) for model, head in json.loads(files)]
    assert attempt(*originals[0][:2]) == ("done", "")
    if sys.platform == "linux":
        import resource

        # A model and its head each reserve 512 MB of addresses, however small they are.
        used = int(Path("/proc/self/statm").read_text(encoding="ascii").split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**31,) * 2)
    for number in range(int(count)):
        model, head, original = originals[number % len(originals)]
        data, done = original.damaged(random.Random(f"{seed} {number}"))
        Path(scratch).write_bytes(data)
        print(f"[{json.dumps([original.architecture, done])}, ", end="", flush=True)
        start = time.process_time()
        outcome = attempt(model, scratch) if head else attempt(scratch, None)
        print(f"{json.dumps([*outcome, time.process_time() - start])}]")


if __name__ == "__main__":
    main(*sys.argv[1:])
