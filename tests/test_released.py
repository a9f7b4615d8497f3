"""What the releases promised: their docs' examples and names, and the files that they stored."""

import dataclasses
import inspect
import json
import os
import re
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from support import PLAIN, ROOT, make_checkpoint, need, need_program
from support.answer_files import answers, write
from support.commands import run, run_here
from support.serving import in_a_thread, wait_for

from foredraft import Engine, Sampling, Speculation
from foredraft.jobs.bench import report

RELEASES = {"0.1.0": "fc4546c", "0.2.0": "cd338ab"}
LATEST = "0.2.0"
CHAIN = Speculation("fixed", depth=3, ngram=False)


@cache
def released_text(*paths):
    need_program("git", "Git")
    shown = subprocess.run(
        ["git", "show", *(f"{RELEASES[LATEST]}:{path}" for path in paths)], cwd=ROOT, capture_output=True
    )
    need(not shown.returncode, "the Git history")
    return shown.stdout.decode()


def names_in_table(page, heading):
    """Those in the first column."""
    table = released_text(f"docs/{page}.md").split(f"\n| {heading} |")[1].split("\n\n")[0]
    return {
        name
        for cell in re.findall(r"^\| (.*?) \|", table, re.MULTILINE)
        for name in re.findall(r"`(\w+)`", cell)
    }


@pytest.mark.parametrize("path", ["README.md", "docs/library.md", "docs/structured-output.md"])
def test_released_python_examples_run(path):
    (example,) = re.findall(r"```python\n(.*?)```", released_text(path), re.DOTALL)
    exec(re.sub(r"SmolLM2-(1\.7B|360M)", "SmolLM2-135M", example), names := {})
    assert names["reply"].text


def test_the_released_example_drafter_runs():
    exec(released_text("examples/alphabet_drafter.py"), names := {})
    assert names["reply"].token_ids == names["plain"].token_ids and names["reply"].stats.accepted > 5


def test_the_names_in_the_released_tables_remain(engine):
    *_, chunk = engine.stream("a", Sampling(max_tokens=3))
    for page, heading, today in [
        ("library", "`Engine.load` argument", inspect.signature(Engine.load).parameters),
        ("library", "Field", [field.name for field in dataclasses.fields(Sampling)]),
        ("drafting", "Field", [field.name for field in dataclasses.fields(Speculation)]),
        ("library", "`Reply` field", chunk.reply.to_dict()),
        ("library", "`Stats` field", chunk.reply.stats.to_dict()),
    ]:
        assert set() < names_in_table(page, heading) <= set(today)


@pytest.mark.parametrize(
    ("pages", "commands"),
    [
        ("commands drafting caching", "generate chat score bench"),
        ("serving", "serve"),
        ("training", "train export generate bench"),
    ],
)
def test_the_flags_in_the_released_pages_remain(pages, commands):
    helps = "".join(run_here(command, "--help").stdout for command in commands.split())
    known = set(
        re.findall(r"--[a-z][a-z-]+", "\n".join(re.findall(r"^  (-.*?)(?:  |$)", helps, re.MULTILINE)))
    )
    text = released_text(*(f"docs/{page}.md" for page in pages.split()))
    ours = "\n".join(re.findall(r"`--[^`]*`|\bforedraft \w+ .*", text))
    assert {"--model"} <= set(re.findall(r"--[a-z][a-z-]+", ours)) <= known


def test_released_routes(engine):
    with in_a_thread(engine, name="m") as server:
        for path in ("/", "/health", "/metrics", "/openapi.json", "/v1/models", "/v1/models/m"):
            assert server.send(path)[0] == 200, path
        assert server.client.completions.create(model="m", prompt="a", max_tokens=2).choices
        assert server.chat([{"role": "user", "content": "a"}], max_tokens=2).choices


@pytest.fixture(scope="module", params=RELEASES)
def released(request, tmp_path_factory):
    """Starts a released command line. It is built from the history once, into pytest's cache."""
    commit = RELEASES[request.param]
    site = request.config.cache.mkdir(f"foredraft-{commit}")
    if not (site / "foredraft").exists():
        source = tmp_path_factory.mktemp("release") / "source.tar.gz"
        archive = ["git", "archive", "--prefix=foredraft/", "--output", source, commit]
        need(not subprocess.run(archive, cwd=ROOT).returncode, "the Git history")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, source]
        subprocess.run(pip, check=True)

    def start(*arguments, stdin=subprocess.DEVNULL, **options):
        program = f"import foredraft.cli.main as m; assert m.__file__.startswith({str(site)!r}); m.main()"
        command = [sys.executable, "-c", program, *map(str, arguments)]
        return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(site)}, stdin=stdin, **options)

    return start


@pytest.mark.slow
@pytest.mark.parametrize("released", ["0.2.0"], indirect=True)
def test_a_released_chat_history_and_cache_dir_open(released, tiny, tmp_path):
    flags = ("--model", tiny, "--cache-dir", tmp_path / "cache", "--max-tokens", 40, "--ignore-eos")
    question = "A question that is long enough to fill a page or two of the KV cache."
    chat = released("chat", *flags, stdin=subprocess.PIPE)
    chat.communicate(f"{question}\n/save {tmp_path / 'then.json'}\n".encode())
    assert chat.returncode == 0 and len(list((tmp_path / "cache/prefixes").iterdir())) > 2

    asked = [{"role": "user", "content": question}], Sampling(0, max_tokens=40, ignore_eos=True)
    reply = Engine.load(tiny, cache_dir=tmp_path / "cache", history=True).generate(*asked, CHAIN)
    assert reply.token_ids == Engine.load(tiny).generate(*asked, PLAIN).token_ids
    assert reply.stats.accepted_by["history"] > 20
    run("chat", *flags, stdin=f"/load {tmp_path / 'then.json'}\n/save {tmp_path / 'now.json'}\n")
    then, now = (json.loads((tmp_path / name).read_bytes()) for name in ("then.json", "now.json"))
    assert then["messages"] == now["messages"] and len(now["messages"]) == 2


def training(model, folder, *flags):
    write(folder / "data.jsonl", *({"prompt": f"Question {index % 4}"} for index in range(40)))
    files = ("--out", folder / "head", "--data", folder / "data.jsonl")
    return ("train", "--model", model, *files, "--threads", 1, "--epochs", 6, "--weights", "bf16", *flags)


def assert_drafts_well(model, head, released):
    """The same text as plain decoding, and about as many accepted drafts as in the release."""
    flags = ["--model", model, "--draft", head, "--weights", "bf16", "--draft-weights", "bf16", "--json"]
    flags += ["--policy", "fixed", "--depth", 3, "--no-ngram", "--max-tokens", 100, "--ignore-eos"]
    then = json.loads(released("generate", "Question 1", *flags, stdout=subprocess.PIPE).communicate()[0])
    engine = Engine.load(model, head, weights="bf16", draft_weights="bf16", threads=1)
    asked = [{"role": "user", "content": "Question 1"}], Sampling(0, max_tokens=100, ignore_eos=True)
    now = engine.generate(*asked, CHAIN)
    assert now.token_ids == engine.generate(*asked, PLAIN).token_ids
    assert now.stats.accepted >= 0.7 * then["stats"]["accepted"] > 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", [("--kind", "eagle3"), ("--kind", "mtp", "--heads", 2)], ids=lambda k: k[1])
def test_released_heads_and_their_exports_draft(released, tmp_path, kind):
    model, head = tmp_path / "model", tmp_path / "head"
    original = make_checkpoint(model, num_hidden_layers=8)  # SpecForge's layout needs seven layers
    original.lm_head.weight.data[2] = 0  # so that replies do not end before there is enough to learn from
    original.bfloat16().save_pretrained(model)
    assert released(*training(model, tmp_path, *kind)).wait() == 0
    assert_drafts_well(model, head, released)
    if kind[1] == "mtp":
        return
    for form in ("speculators", "specforge", "onnx", "mnn"):
        export = ("export", head, "--model", model, "--format", form, "--out", tmp_path / form)
        assert released(*export).wait() == 0
    for form in ("speculators", "specforge"):
        assert_drafts_well(model, tmp_path / form, released)

    from foredraft.export.mnn_head import open_mnn
    from foredraft.export.onnx_head import open_onnx

    today = tmp_path / "today"
    run("export", head, "--model", model, "--format", "onnx", "--out", today)
    random = np.random.default_rng(0)
    captured = {"fc_hidden": random.standard_normal((1, 3, 216), np.float32)}
    states = open_onnx(today / "eagle_fc.onnx")(captured)["hidden_states"]
    inputs = {
        "input_embed": random.standard_normal((3, 72), np.float32),
        "hidden_states": states,
        "attention_mask": np.triu(np.full((1, 1, 3, 3), np.finfo("f").min), 1),
        "position_ids": np.arange(3, dtype=np.int32)[None],
        "past_key_values": np.zeros((2, 1, 0, 1, 64), np.float32),
        "logits_index": np.array([-1], np.int32),
    }
    logits = open_onnx(today / "eagle.onnx")(inputs)["logits"]
    graphs = [open_onnx(tmp_path / f"onnx/{name}.onnx") for name in ("eagle_fc", "eagle")]
    for (fc, layer), shape in ((graphs, (3, 72)), (open_mnn(tmp_path / "mnn"), (3, 1, 72))):
        np.testing.assert_allclose(fc(captured)["hidden_states"], states, atol=0.01)
        found = layer(inputs | {"input_embed": inputs["input_embed"].reshape(shape)})["logits"]
        np.testing.assert_allclose(found, logits, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("awaited", ["shard-000001.safetensors", "checkpoint.pt"])
def test_a_released_training_run_resumes(released, tiny, tmp_path, awaited):
    import torch

    command, unfinished = training(tiny, tmp_path, "--json"), tmp_path / "head/unfinished"
    with released(*command) as process:
        wait_for((unfinished / awaited).exists, 600)
        process.kill()
    checkpoint = unfinished / "checkpoint.pt"
    reached = torch.load(checkpoint)["curve"] if checkpoint.exists() else []
    done = run(*command)
    assert "unfinished run" in done.stderr and json.loads(done.stdout)["curve"][: len(reached)] == reached
    assert_drafts_well(tiny, tmp_path / "head", released)


@pytest.mark.slow
def test_a_released_benchmark_result_is_shown_and_has_todays_keys(released, tiny, tmp_path):
    def paths(value, above=()):
        items = value.items() if isinstance(value, dict) else ()
        counters = ("drafted_by", "accepted_by", "stops")
        return {above}.union(*(paths(v, (*above, key)) for key, v in items if key not in counters))

    write(tmp_path / "in.txt", "one")
    command = ("bench", "--model", tiny, "--threads", 1, "--prompts", tmp_path / "in.txt", "--json")
    assert released(*command, tmp_path / "then.json").wait() == 0
    then, now = json.loads((tmp_path / "then.json").read_text("utf-8")), json.loads(run(*command).stdout)
    assert report.table(then).row_count == 2 and report.plot(then, ".png").startswith(b"\x89PNG")
    assert paths(then) <= paths(now) and paths(then["prompts"][0]) <= paths(now["prompts"][0])


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--acceptance", "rejection", "--system", "S", "--seed", 1)], ids=len)
def test_a_released_answer_file_resumes_whole(released, tiny, tmp_path, flags):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    prompts = [
        {"id": "a", "prompt": "one", "temperature": "hot"},  # an error, which is tried again
        {"prompt": "two", "options": {"seed": 5.0, "stop": ["x"]}, "note": "unused"},
        {"custom_id": "c", "system": "T", "conversations": [{"from": "human", "value": "é"}]},
    ]
    write(source, *prompts)
    command = ("generate", "--model", tiny, "--max-tokens", 5, "--input", source, "--output", output, *flags)
    assert released(*command).wait() == 0
    then = [answer for answer in answers(output) if "text" in answer]
    write(source, *prompts, {"prompt": "four"})
    assert "2 of 4 prompts" in run(*command).stderr
    assert answers(output)[:2] == then and {answer["id"] for answer in answers(output)} == {"a", 2, "c", 4}
