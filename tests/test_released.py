"""What version 0.1.0 promised: its names, arguments, flags and routes, and the files that it stored."""

import inspect
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from support import PLAIN, ROOT, make_checkpoint, need
from support.answer_files import answers, write
from support.commands import run
from support.serving import in_a_thread, wait_for

import foredraft
from foredraft import Engine, Sampling, Speculation
from foredraft.cli.main import main
from foredraft.jobs.bench import report

RELEASE = "fc4546c"
# New arguments may follow these. Those after a star could only be given by name.
SIGNATURES = {
    "Engine.load": "model draft=None backend='auto' weights=None threads=None * device=None "
    "draft_weights=None cache_tokens=None progress",
    "Engine.encode": "self prompt chat_template_kwargs=None",
    "Engine.generate": "self prompt sampling=None speculation=None * chat_template_kwargs=None",
    "Engine.stream": "self prompt sampling=None speculation=None * chat_template_kwargs=None",
    "Engine.generate_batch": "self prompts sampling=None speculation=None * chat_template_kwargs=None",
    "Engine.requests": "self prompt samplings speculation chat_template_kwargs",
    "Engine.clear_cache": "self",
    "Sampling": "temperature=1.0 top_k=None top_p=1.0 min_p=0.0 seed=None max_tokens=None min_tokens=0 "
    "stop=() stop_token_ids=() ignore_eos=False repetition_penalty=1.0 presence_penalty=0.0 "
    "frequency_penalty=0.0 logit_bias logprobs=None json_schema=None regex=None stop_check=None grammar=None",
    "Speculation": "policy='auto' depth=None width=None max_rows ngram=True prediction=None "
    "min_probability=0.0 min_logit_gap=0.0 min_acceptance=0.4 draft_temperature=None draft_top_k draft_top_p "
    "acceptance='exact'",
    "Reply": "text token_ids finish_reason logprobs drafted_by seed stats",
    "Chunk": "token_ids pieces logprobs drafted_by reply drafted=0",
    "TokenLogprobs": "logprob top",
    "Guess": "tokens probabilities confidence=None drawn_from=None",
    "Node.path": "self",
    "Drafter.propose": "self frontier",
    "Drafter.serves": "self request",
    "Drafter.can_follow": "self node",
    "Drafter.cost": "self rows context requests=1",
    "Drafter.backlog": "self request",
    "Drafter.read_prompt": "self request",
    "Drafter.commit": "self tree path",
    "Drafter.release": "self request",
    "Drafter.clear_cache": "self",
}
STATS = """prompt_tokens cached_tokens output_tokens rounds drafted accepted rejected bonus target_passes
draft_passes tokens_per_round tokens_per_second acceptance_by_depth drafted_by accepted_by stops seconds
first_token_seconds decode_seconds mean_top_probability mean_logit_gap"""
_ENGINE_FLAGS = """model draft backend device weights draft-weights threads cache-tokens temperature top-k
top-p min-p seed max-tokens min-tokens stop stop-token-ids ignore-eos repetition-penalty presence-penalty
frequency-penalty logit-bias policy depth width max-rows ngram no-ngram prediction prediction-file
min-probability min-logit-gap min-acceptance draft-temperature draft-top-k draft-top-p acceptance"""
_REPLY_FLAGS = f"{_ENGINE_FLAGS} logprobs json-schema regex grammar"
_CHAT_FLAGS = f"{_REPLY_FLAGS} system chat-template-kwargs image colour color profile"
FLAGS = {
    "generate": f"{_CHAT_FLAGS} raw json input output",
    "chat": _CHAT_FLAGS,
    "bench": f"{_REPLY_FLAGS} prompts limit json plot",
    "serve": f"{_ENGINE_FLAGS} host port api-key served-model-name max-queue replicas ray-address",
    "train": "model out data kind heads minutes tokens epochs weights threads seed overwrite json",
    "export": "model format out overwrite json",
}
CHAIN = Speculation("fixed", depth=3, ngram=False)


@pytest.mark.parametrize("name", SIGNATURES)
def test_released_arguments_keep_their_places_and_defaults(name):
    owner, _, method = name.partition(".")
    function = getattr(getattr(foredraft, owner), method) if method else getattr(foredraft, owner)
    today = dict(inspect.signature(function).parameters)
    in_order, _, by_name = (part.split() for part in SIGNATURES[name].partition("*"))
    positional = [key for key, p in today.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional[: len(in_order)] == [argument.split("=")[0] for argument in in_order]
    for key, _, default in (argument.partition("=") for argument in in_order + by_name):
        parameter = today.pop(key)
        assert not default or repr(parameter.default) == default
    assert all(added.default is not added.empty for added in today.values())


def test_released_names_and_fields(engine):
    names = "Chunk Drafter Engine Frontier Guess InputError Node Reply Sampling Speculation Stats Tree"
    assert {*names.split(), "TokenLogprobs"} <= set(foredraft.__all__)
    assert issubclass(foredraft.InputError, ValueError)
    *_, chunk = engine.stream("a", Sampling(max_tokens=3))
    reply = chunk.reply
    assert isinstance(chunk.text, str) and len(chunk.from_draft) == len(chunk.token_ids)
    assert {*SIGNATURES["Reply"].split(), "from_draft"} <= reply.to_dict().keys()
    assert set(STATS.split()) <= reply.stats.to_dict().keys() & set(dir(reply.stats))
    assert {"prompt", "draft", "verify", "sample"} <= reply.stats.seconds.keys()
    assert {"recent", "token", "depth", "parent"} <= set(dir(foredraft.Node))


@pytest.mark.parametrize("command", FLAGS)
def test_released_flags(command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["foredraft", command, "--help"])
    monkeypatch.setattr("warnings.showwarning", None)  # main() replaces it
    with pytest.raises(SystemExit):
        main()
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("  -")]
    listed = {word.strip(",") for line in lines for word in line.strip().split("  ")[0].split()}
    assert {f"--{flag}" for flag in FLAGS[command].split()} <= listed


def test_released_routes(engine):
    with in_a_thread(engine, name="m") as server:
        pages = ("/", "/page.js", "/page.css", "/health", "/metrics", "/openapi.json")
        for path in (*pages, "/v1/models", "/v1/models/m"):
            assert server.send(path)[0] == 200, path
        assert server.client.completions.create(model="m", prompt="a", max_tokens=2).choices
        assert server.chat([{"role": "user", "content": "a"}], max_tokens=2).choices


@pytest.fixture(scope="module")
def released(request, tmp_path_factory):
    """Starts the released command line. It is built from the history once, into pytest's cache."""
    site = request.config.cache.mkdir(f"foredraft-{RELEASE}")
    if not (site / "foredraft").exists():
        source = tmp_path_factory.mktemp("release") / "source.tar.gz"
        archive = ["git", "archive", "--prefix=foredraft/", "--output", source, RELEASE]
        need(not subprocess.run(archive, cwd=ROOT).returncode, "the Git history")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, source]
        subprocess.run(pip, check=True)

    def start(*arguments, **options):
        program = "import foredraft.assembly, foredraft.cli.main as m; m.main()"  # only it has `assembly`
        command = [sys.executable, "-c", program, *map(str, arguments)]
        return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(site)}, **options)

    return start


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
    then, now = json.loads((tmp_path / "then.json").read_text()), json.loads(run(*command).stdout)
    assert report.table(then).row_count == 2 and report.plot(then, ".png").startswith(b"\x89PNG")
    assert paths(then) <= paths(now) and paths(then["prompts"][0]) <= paths(now["prompts"][0])


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--acceptance", "rejection", "--system", "S", "--seed", 1)], ids=len)
def test_a_released_answer_file_resumes_whole(released, tiny, tmp_path, flags):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    prompts = [
        {"id": "a", "prompt": "one", "temperature": "0.7"},  # an error then, and tried again now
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
