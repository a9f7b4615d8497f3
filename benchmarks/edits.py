"""An agent's edit: the model has read a file with numbered lines, and rewrites it inside a tool call."""

import json
import textwrap
from pathlib import Path

from benchmarks.common import AUTO, LARGE, PLAIN, Options, Result
from foredraft import Engine, Sampling

_LINES = 150


def measure(options: Options) -> Result:
    """The file is part of Python's own textwrap.py. The call's opening is given."""
    source = Path(textwrap.__file__).read_text(encoding="utf-8").splitlines()
    first = next(at for at, line in enumerate(source) if line.startswith("    def _handle_long_word"))
    lines = source[first : first + _LINES]
    numbered = "\n".join(f"{at:6}\t{line}" for at, line in enumerate(lines, 1))
    task = "Rename the variable cur_len to used, and call write_file with the whole new file."
    model = str(options.gguf / "1.7B-Q4_K_M.gguf") if options.gguf else LARGE
    engine = Engine.load(model, "auto", threads=options.threads)
    call = json.dumps(
        {"name": "write_file", "arguments": {"path": "wrap.py", "content": "\n".join(lines[:2])}}
    )
    prompt = engine.encode([{"role": "user", "content": f"This is wrap.py:\n{numbered}\n\n{task}"}])
    prompt += engine.tokenizer.encode("<tool_call>" + call.removesuffix('"}}'))
    sampling = Sampling(0, max_tokens=2500, stop=['"}}', "</tool_call>"])
    drafted, plain = (engine.generate(prompt, sampling, way) for way in (AUTO, PLAIN))
    return {
        "draft": engine.setup.draft,
        "tokens": drafted.stats.output_tokens,
        "escaped_lines": drafted.text.count("\\n"),
        "tokens_per_round": drafted.stats.tokens_per_round,
        "tokens_per_second": [reply.stats.tokens_per_second for reply in (plain, drafted)],
        "speedup": drafted.stats.tokens_per_second / plain.stats.tokens_per_second,
        "same_ids": drafted.token_ids == plain.token_ids,
        "ending": drafted.text[-200:],
    }
