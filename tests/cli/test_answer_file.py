"""`generate --input FILE --output FILE`."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import PLAIN, user
from support.answer_files import answers, write
from support.commands import run, run_here
from support.heads import random_tensors, save_head
from support.serving import wait_for

from foredraft import Engine, InputError, Sampling
from foredraft.jobs.answer_file import AnswerFile, answer_line


def test_lines_keep_their_ids_and_options_and_a_bad_one_stops_no_other(tiny, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [
        {"id": "a", "prompt": "one", "Max_Tokens": 3.0, "note": "unused"},
        '{"id": "torn", "prompt": ',
        {
            "prompt": "two",
            "options": {"temperature": 1, "seed": 4, "logit_bias": {"9": 2}},
            "policy": "fixed",
        },
        {"id": 7, "prompt": "three", "temperature": -1},
        {"id": 8, "prompt": "a" * 600},
        {"id": 9, "text": "no prompt"},
        {"id": "a", "prompt": "four", "regex": "x{4}"},
    ]
    write(source, *lines)
    command = (
        "generate",
        "--model",
        tiny,
        "--max-tokens",
        6,
        "--system",
        "S",
        "--input",
        source,
        "--output",
        output,
    )
    assert "ignored: note" in run(*command).stderr

    def plain(text, **options):
        messages = [{"role": "system", "content": "S"}, *user(text)]
        return Engine.load(tiny).generate(messages, Sampling(**options), PLAIN).text

    found = answers(output)
    assert sorted((str(a["id"]), a["text"]) for a in found if "text" in a) == sorted(
        [
            ("a", plain("one", temperature=0, max_tokens=3)),
            ("3", plain("two", seed=4, max_tokens=6, logit_bias={9: 2})),
            ("a", "xxxx"),
        ]
    )
    errors = {answer["id"]: answer["error"] for answer in found if "error" in answer}
    causes = {2: "line 2: not valid JSON", 7: "line 4: temperature", 8: "line 5: the prompt has", 9: "line 6"}
    assert errors.keys() == causes.keys() and all(causes[key] in errors[key] for key in causes)

    before = output.read_bytes()
    assert "other options" in run(*command, "--seed", 1, status=2).stderr and output.read_bytes() == before
    write(source, lines[0], {"id": "mended", "prompt": "five"}, *lines[2:])
    run(*command, "--policy", "off")
    assert answers(output)[:3] == [answer for answer in found if "text" in answer]
    assert sorted((str(a["id"]), "error" in a) for a in answers(output)[3:]) == [
        ("7", True), ("8", True), ("9", True), ("mended", False),
    ]  # fmt: skip


@pytest.mark.parametrize("flags", [(), ("--acceptance", "hot", "--draft", "head")])
def test_a_file_of_format_1_is_known_again(tmp_path, flags):
    """The key is pinned: changing how it is made would strand every half-done file."""
    write(tmp_path / "in", {"id": "q", "prompt": "hi", "seed": 1})
    write(tmp_path / "out", {"format_version": 1, "id": "q", "text": "", "key": "cd1d6c45136f4ad8"})
    files = ("--input", tmp_path / "in", "--output", tmp_path / "out", *flags)
    assert (
        "1 of 1 prompts" in run_here("generate", "--model", "/not/loaded", "--temperature", 0, *files).stderr
    )


def test_a_setting_that_changes_the_text_cannot_change_on_resuming(deep, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    write(source, {"prompt": "one"})
    head = save_head(tmp_path / "head", random_tensors())
    command = ("generate", "--model", deep[0], "--max-tokens", 4, "--input", source, "--output", output)
    hot = ("--draft", head, "--acceptance", "hot")
    run_here(*command, *hot)
    (answer,) = answers(output)
    assert answer["text"] and answer["settings"] == {"acceptance": "hot", "draft": str(head)}
    for changed in (hot[:2], (*hot, "--draft", "another"), (*hot, "--backend", "torch")):
        assert "other options" in run_here(*command, *changed, status=2).stderr and answers(output) == [
            answer
        ]
    assert "1 of 1 prompts" in run_here(*command, *hot, "--threads", 1, "--backend", "native").stderr

    output.unlink()
    run_here(*command)
    assert "other options" in run_here(*command, *hot, status=2).stderr
    write(source, {"prompt": "one", "acceptance": "rejection"})
    assert "other options" in run_here(*command, status=2).stderr


def test_a_killed_run_resumes_with_none_lost_or_doubled(tiny, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    write(source, *({"prompt": "go", "seed": seed, "max_tokens": 1 + seed % 90} for seed in range(300)))
    command = ["generate", "--model", tiny, "--temperature", "1", "--input", source, "--output", output]
    killed = subprocess.Popen([sys.executable, "-m", "foredraft", *command])
    wait_for(lambda: output.exists() and output.read_bytes().count(b"\n") > 5)
    killed.kill()
    killed.wait()
    assert output.read_bytes().count(b"\n") < 300
    run(*command)
    whole = [json.loads(line) for line in run(*command[:-2]).stdout.split("\n")[:-1]]
    assert sorted((a["id"], a["text"]) for a in answers(output)) == sorted(
        (a["id"], a["text"]) for a in whole
    )
    assert sorted(answer["id"] for answer in whole) == list(range(1, 301))


@given(st.lists(st.text(st.characters(), max_size=5), min_size=1, max_size=3), st.floats(0, 1))
def test_a_file_cut_anywhere_keeps_its_whole_lines(tmp_path_factory, texts, share):
    lines = [answer_line(str(key), {"text": text}) for key, text in enumerate(texts)]
    path, cut = tmp_path_factory.mktemp("cut") / "out", b"".join(lines)
    path.write_bytes(cut[: int(share * len(cut))])
    with ExitStack() as stack:
        file = AnswerFile(path, [str(key) for key in range(len(texts))], stack)
        for line in lines[len(file.replies) :]:
            file.append(line)
    assert path.read_bytes() == cut


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"my notes", "not one of"),
        (b'{"prompt": "a"}\n', "not one of"),
        (b'{"format_version": 2, "key": "k"}', "upgrade"),
    ],
)
def test_another_file_is_left_alone(tmp_path, content, cause):
    (tmp_path / "out").write_bytes(content)
    with pytest.raises(InputError, match=cause), ExitStack() as stack:
        AnswerFile(tmp_path / "out", ["k"], stack)
    assert (tmp_path / "out").read_bytes() == content


def test_two_runs_cannot_share_a_file(tmp_path):
    with ExitStack() as stack:
        AnswerFile(tmp_path / "out", [], stack)
        with pytest.raises(InputError, match="another run"):
            AnswerFile(tmp_path / "out", [], stack)
