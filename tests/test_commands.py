"""The command line, run as a user runs it."""

import json
import re
import subprocess
import sys
from dataclasses import fields

import pytest
from support import PLAIN, SMALL, edit_config, real_engine, user

import foredraft
from foredraft import Engine, Sampling, Speculation
from foredraft.cli.flags import SamplingFlags, SpeculationFlags
from foredraft.cli.terminal import inert


def run(*arguments, stdin="", status=0):
    command = [sys.executable, "-m", "foredraft", *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stderr
    return done


def test_generate_streams_the_librarys_text():
    messages = [{"role": "system", "content": "Be brief."}, *user("Name three colours.")]
    expected = real_engine(SMALL, SMALL).generate(messages, Sampling(0, max_tokens=20), PLAIN).text
    flags = (
        "--model",
        SMALL,
        "--draft",
        SMALL,
        "--policy",
        "fixed",
        "--system",
        "Be brief.",
        "--max-tokens",
        20,
    )
    done = run("generate", *flags, "--colour", "--profile", stdin="Name three colours.\n")
    assert "\033[32m" in done.stdout and re.sub(r"\033\[\d+m", "", done.stdout) == expected + "\n"
    assert all(
        words in done.stderr for words in ("Loading", "verify", "mean top probability", "mean logit gap")
    )


def test_json_output_and_the_checkpoints_defaults(tiny_copy):
    edit_config(
        tiny_copy, "generation_config.json", do_sample=True, temperature=0.5, top_k=9, max_new_tokens=7
    )
    flags = ("--seed", 3, "--top-k", 4, "--logit-bias", "9=2", "--logprobs", 2)
    reply = json.loads(run("generate", "--model", tiny_copy, "--raw", "hi", "--json", *flags).stdout)
    expected = Engine.load(tiny_copy).generate(
        "hi", Sampling(0.5, 4, seed=3, max_tokens=7, logit_bias={9: 2})
    )
    assert (reply["token_ids"], reply["text"], reply["seed"]) == (expected.token_ids, expected.text, 3)
    assert len(reply["from_draft"]) == len(reply["logprobs"]) == reply["stats"]["output_tokens"]


def test_chat_remembers_and_reads_only_what_is_new():
    done = run(
        "chat", "--model", SMALL, "--max-tokens", 8, stdin="Hello\n\nAgain\n/clear\nHello\n/exit\nNever"
    )
    turns = [tuple(map(int, counts)) for counts in re.findall(r"\((\d+) of (\d+) prompt", done.stderr)]
    (_, first), (cached, _), (_, third) = turns
    assert cached > first == third


def test_bench_saves_its_result_with_the_hardware(tiny, tmp_path):
    (tmp_path / "in.jsonl").write_text(
        '{"task": "[red]$a^$", "prompt": "one"}\n{"task": "b", "prompt": "two"}'
    )
    files = (
        "--prompts",
        tmp_path / "in.jsonl",
        "--json",
        tmp_path / "out.json",
        "--plot",
        tmp_path / "out.png",
    )
    done = run(
        "bench",
        "--model",
        tiny,
        "--draft",
        tiny,
        "--policy",
        "fixed",
        "--temperature",
        1,
        "--ignore-eos",
        *files,
    )
    result = json.loads((tmp_path / "out.json").read_text())
    assert "[red]$a^$" in done.stdout and list(result["tasks"]) == ["[red]$a^$", "b"]
    assert result["format_version"] == 1 and result["setup"]["cpu"] and result["overall"]["same_text"] == 2
    seconds = {
        way: sum(prompt[way]["decode_seconds"] for prompt in result["prompts"])
        for way in ("plain", "speculative")
    }
    assert result["overall"]["speedup"] == pytest.approx(seconds["plain"] / seconds["speculative"])
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("generate", "hi"), "no folder"),
        (("generate", ""), "empty"),
        (("generate", "hi", "--temperature", "nan"), "temperature"),
        (("chat", "--logit-bias", "the"), "--logit-bias"),
        (("bench", "--prompts", "/nowhere/file"), "cannot read"),
        (("bench", "--json", "/nowhere/file"), "cannot write"),
        (("bench", "--plot", "chart.doc"), ".png"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(arguments, cause):
    done = run(*arguments, "--model", "/nowhere/model", status=2)
    assert not done.stdout and done.stderr.count("\n") == 1 and cause in done.stderr


def test_every_option_has_a_flag():
    def names(*kinds):
        return {field.name for kind in kinds for field in fields(kind)}

    assert names(Sampling, Speculation) - names(SamplingFlags, SpeculationFlags) == {"stop_check"}


def test_text_cannot_drive_the_terminal():
    assert inert("a\033[2J\tb\r\n") == "a\ufffd[2J\tb\n"


def test_the_library_needs_no_pytorch(tiny):
    program = "import sys, foredraft; foredraft.Engine.load(sys.argv[1]).generate('a')"
    program += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, tiny], check=True)


def test_a_chat_that_outgrows_the_context_drops_its_oldest_turns(tiny):
    flags = ("--model", tiny, "--system", "s" * 100, "--max-tokens", 20, "--regex", "r{20}")
    done = run("chat", *flags, stdin="".join(f"{letter * 100}\n" for letter in "abcde"))
    turns = [tuple(map(int, counts)) for counts in re.findall(r"\((\d+) of (\d+) prompt", done.stderr)]
    assert done.stdout == ("r" * 20 + "\n") * 5 and done.stderr.count("its oldest turn is dropped") == 3
    assert turns[1][1] == turns[4][1] <= 512 - 20 and turns[4][0] > 100  # the system message stays


def test_a_schema_inline_or_from_a_file(tiny, tmp_path):
    (tmp_path / "schema.json").write_text(schema := '{"const": [1, "é"]}', encoding="utf-16")
    for given in (schema, tmp_path / "schema.json"):
        done = run("generate", "hi", "--model", tiny, "--json-schema", given)
        assert json.loads(done.stdout) == [1, "é"] and done.stderr.count("n-grams alone") == 1


@pytest.mark.parametrize("arguments", [("hi",), ("hi", "--json"), ("--input", "-")])
def test_a_closed_pipe_is_left_quietly(tiny, arguments):
    command = [sys.executable, "-m", "foredraft", "generate", "--model", tiny, "--draft", tiny, *arguments]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    process.stdout.close()
    process.stdout = None
    assert all(line.startswith(b"Loading") for line in process.communicate(b"hi")[1].splitlines())


def test_help_and_the_version_load_nothing_heavy():
    assert run("--version").stdout == f"foredraft {foredraft.__version__}\n"
    program = (
        "import sys, foredraft.cli.main; assert not {'numpy', 'tokenizers', 'jinja2'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    assert all(getattr(foredraft, name) for name in foredraft.__all__)
