"""`foredraft train --kind draft`: what it learns, where it is kept, who may use it, and how it fails."""

import errno
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import save_file
from support import PLAIN, SHORT_PROMPTS, SMALL, make_checkpoint, user
from support.commands import run_here
from support.ggufs import write_gguf
from support.heads import random_tensors, save_head
from support.ollama_store import own_stores, put_in_ollama
from support.serving import as_a_command
from support.vocabularies import sentencepiece_tokenizer

from foredraft import Engine, InputError, Sampling, Speculation
from foredraft.checkpoints.checkpoint import Description
from foredraft.drafters.translated.reading import Reading
from foredraft.loading import candidates, distilled
from foredraft.training.draft import distil as distil_module
from foredraft.training.draft import student, writing
from foredraft.training.draft.distil import distil
from foredraft.training.draft.given import Exchange, read_data, read_history
from foredraft.training.draft.labels import Labeller
from foredraft.training.draft.student import DraftLesson
from foredraft.training.draft.texts import LabelledText
from foredraft.training.job import Job, Silent

CHAIN = Speculation("fixed", depth=3, ngram=False)
QUESTIONS = ["Why?", "How so?", "And then?"]
GREEDY = Sampling(0, max_tokens=24, ignore_eos=True)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A target, another of its shape, and a sibling of a third of its size, which knows nothing of either."""
    root = tmp_path_factory.mktemp("models")
    for seed, (name, layers) in enumerate({"target": 8, "twin": 8, "small": 2}.items()):
        model = make_checkpoint(root / name, seed=seed, num_hidden_layers=layers)
        model.lm_head.weight.data[2] = 0  # so that no greedy reply ends early
        model.save_pretrained(root / name)
        (root / "gguf").mkdir(exist_ok=True)
        write_gguf(root / f"gguf/{name}.gguf", model, root / name, "F16")
    return root


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine with no other models, on which tiny ones count as large and replies are short."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setattr(candidates, "LEAST_FOR_SIBLING", 0)
    monkeypatch.setattr(writing, "_REPLY_TOKENS", 24)
    monkeypatch.setattr(writing, "_PASSAGE_TOKENS", (4, 8))
    monkeypatch.setattr(writing, "_TEMPERATURE", 0)  # a random model's samples have nothing in common
    monkeypatch.setattr(student, "_LEARNING_RATE", 0.01)  # nor has a random drafter anything to lose
    with own_stores(tmp_path) as ollama:
        yield ollama


@pytest.fixture
def data(tmp_path):
    (tmp_path / "prompts.json").write_text(json.dumps(QUESTIONS * 6))
    return tmp_path / "prompts.json"


def job_for(model, data=None, **settings):
    return Job(str(model), data=data, kind="draft", threads=1, **settings)


def tokens_a_round(engine):
    """Its drafts must change no token."""
    drafted, plain = (engine.generate_batch(map(user, QUESTIONS), GREEDY, way) for way in (CHAIN, PLAIN))
    assert [reply.token_ids for reply in drafted] == [reply.token_ids for reply in plain]
    return sum(len(reply.token_ids) - 1 for reply in drafted) / sum(reply.stats.rounds for reply in drafted)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_auto_takes_the_distilled_sibling_by_the_targets_weights(models, machine, data, tmp_path):
    before = tokens_a_round(Engine.load(models / "target", "auto", threads=1))
    flags = "--kind", "draft", "--data", data, "--epochs", 10, "--threads", 1, "--json"
    done = run_here("train", "-m", models / "target", *flags)
    assert "a round of three drafts went from" in done.stderr and json.loads(done.stdout)["kept"]
    (folder,) = (tmp_path / "data/foredraft/drafters").iterdir()
    assert json.loads((folder / "training.json").read_text("utf-8"))["format_version"] == 1

    shutil.copytree(models / "target", tmp_path / "hub/models--other--name/snapshots/0")
    engine = Engine.load("other/name", "auto", threads=1)
    assert engine.setup.draft == str(folder) and tokens_a_round(engine) > before + 1
    assert f"{folder}: a small model that has learnt" in run_here("models").stdout
    assert Engine.load(models / "twin", "auto", threads=1).setup.draft == str(models / "small")

    # It is an ordinary model, in which only the layers' matrices have changed.
    theirs, original = map(transformers.AutoModelForCausalLM.from_pretrained, (folder, models / "small"))
    changed = {
        name for name, x in theirs.state_dict().items() if not x.equal(original.state_dict()[name].to(x))
    }
    assert changed == {name for name in original.state_dict() if name.endswith("proj.weight")}
    chat = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template
    assert chat(user("Why?"), add_generation_prompt=True)["input_ids"] == engine.encode(user("Why?"))


def test_the_saved_model_is_the_one_that_was_measured(models, machine, tmp_path):
    (same := tmp_path / "same.json").write_text(json.dumps(QUESTIONS[:1] * 4))
    record = distil(job_for(models / "target", same, epochs=4, out=tmp_path / "out"), Silent())
    engine = Engine.load(models / "target", tmp_path / "out", threads=1, draft_weights="bf16")
    reply = engine.generate(user(QUESTIONS[0]), Sampling(0, max_tokens=24), CHAIN)
    promised = 1 + sum(record["curve"][-1]["acceptance_by_depth"])
    assert 1.2 < promised < 3.5 and reply.stats.tokens_per_round == pytest.approx(promised, rel=0.15)


@pytest.mark.parametrize("kind", ["ollama and gguf", "only transformers runs them", "another tokenizer"])
def test_any_target_and_any_small_model(models, machine, data, tmp_path, kind):
    target, start = models / "target", tmp_path / "start"
    if kind == "ollama and gguf":
        put_in_ollama(machine, target := "big", model=(models / "gguf/target.gguf").read_bytes())
        start = models / "gguf/small.gguf"
    elif kind == "another tokenizer":
        make_checkpoint(start, vocab_size=sentencepiece_tokenizer().get_vocab_size())
        sentencepiece_tokenizer().save(str(start / "tokenizer.json"))
    else:
        make_checkpoint(target := tmp_path / "target", "olmo2", num_hidden_layers=4)
        make_checkpoint(start, "gpt2", seed=1)
    record = distil(job_for(target, data, draft=str(start)), Silent())
    trained, untrained = (tokens_a_round(Engine.load(target, x, threads=1)) for x in ("auto", start))
    assert record["kept"] and trained > untrained


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "granite", "lfm2", "qwen3_5_text"])
def test_small_models_of_other_families_learn(models, machine, data, tmp_path, family):
    layer_types = {"lfm2": "conv", "qwen3_5_text": "linear_attention"}
    settings = {"layer_types": [layer_types[family], "full_attention"]} if family in layer_types else {}
    make_checkpoint(start := tmp_path / "start", family, head_dim=16, hidden_size=96, **settings)
    distil(job_for(models / "target", data, draft=str(start)), Silent())
    trained, untrained = (Engine.load(models / "target", draft, threads=1) for draft in ("auto", start))
    assert "drafters" in trained.setup.draft and tokens_a_round(trained) > tokens_a_round(untrained)


def test_with_no_data_the_target_writes_with_and_without_reasoning(models, machine, tmp_path, monkeypatch):
    target = shutil.copytree(models / "target", tmp_path / "reasons")
    template = "{% for m in messages %}U:{{ m.content }}\n{% endfor %}A:"
    template += "{{ '-' if enable_thinking is false else '+' }}"
    (target / "chat_template.jinja").write_text(template)
    prompts, make_shard = [], writing.make_shard
    monkeypatch.setattr(
        writing, "make_shard", lambda x, t: prompts.extend(y.prompt for y in x) or make_shard(x, t)
    )
    monkeypatch.setattr(writing, "BATCH", 4)
    monkeypatch.setattr(writing.OwnQuestions, "_whole_sentences", lambda self, tokens, task: tokens[:3])
    record = distil(job_for(target, draft=str(models / "small"), tokens=280, epochs=1), Silent())
    assert not record["private"] and 0 < record["corpus_tokens"] < 400
    endings = [Description(target).tokenizer.decode(prompt[-1:]) for prompt in prompts]
    assert endings[:12] == [*"++++----++++"]


def test_requests_for_code_and_in_chinese_are_kept_and_answered_without_reasoning(
    tiny, tmp_path, monkeypatch
):
    target = shutil.copytree(tiny, tmp_path / "reasons")
    engine = Engine.load(target, threads=1)
    runs_on = SimpleNamespace(token_ids=engine.tokenizer.encode("x. y"), finish_reason="length")
    monkeypatch.setattr(Engine, "generate_batch", lambda self, starts, options: [runs_on] * len(starts))
    for reasons in ("enable_thinking is not false", "enable_thinking is true"):
        template = f"{{{{ messages[0].content }}}}{{{{ '+' if {reasons} else '-' }}}}"
        (target / "chat_template.jinja").write_text(template)
        batch = writing.prompt_batches(Engine.load(target, threads=1), None, "seed")
        prompts = [engine.tokenizer.decode(prompt) for index in range(3) for prompt in batch(index)]
        assert len(prompts) == 3 * writing.BATCH and not any("x. y" in prompt for prompt in prompts)
        assert [prompt[-1] for prompt in prompts if prompt[0] >= "\u4e00"] == [*"---"]


@pytest.mark.parametrize(("seconds_to_write", "tokens"), [(0.01, 2000), (0.06, 666), (0.2, 250)])
def test_training_gets_a_third_of_the_time_within_one_or_two_passes(monkeypatch, seconds_to_write, tokens):
    now = [0.0]
    monkeypatch.setattr(writing.time, "monotonic", lambda: now[0])
    writer = writing.Writer(SimpleNamespace(shards=list), job_for("any", minutes=1), 0.02, Silent())
    now[0] = tokens * seconds_to_write
    assert writer._progress(tokens) == pytest.approx(1, rel=0.01)


def test_a_sampled_text_is_judged_by_the_targets_likeliest_tokens():
    text = LabelledText.given([0], [5, 6])
    text.choices[1, 1], text.logprobs[1, :2] = 7, np.log([0.1, 0.9])
    assert text.likeliest.tolist() == [5, 7]


def test_rivals_are_spelt_in_the_draft_models_tokens(tiny):
    target, draft = Description(SMALL).tokenizer, Description(tiny).tokenizer  # the second has only bytes
    rows = [{" cat": 0.5, " car": 0.3, " dog": 0.15, "s": 0.05}, {".": 0.9, "<|im_end|>": 0.1}]
    text = LabelledText.given(target.encode("A"), [0, 0, target.end_token])
    for place, row in enumerate(rows):
        text.choices[place, : len(row)] = [token for word in row for token in target.encode(word)]
        text.logprobs[place, : len(row)] = np.log(list(row.values()))
    text.choices[2, 0] = target.end_token
    spelt = Labeller(draft, target, 259, 512)(text)
    assert draft.decode(spelt.reply) == " cat."
    found = [{} for _ in spelt.reply]
    for place, rank in np.argwhere(np.isfinite(spelt.logprobs)):
        letter = draft.decode([spelt.choices[place, rank]])
        found[place][letter] = found[place].get(letter, 0) + np.exp(spelt.logprobs[place, rank])
    expected = [{" ": 0.95, "s": 0.05}, {"c": 0.8, "d": 0.15}, {"a": 0.8}, {"t": 0.5, "r": 0.3}, {".": 0.9}]
    assert found == [pytest.approx(row) for row in expected]


def test_it_learns_from_the_prompt_that_it_will_be_given(tiny, monkeypatch):
    engine, given, start = Engine.load(tiny, SMALL, threads=1), [], Reading.__init__
    monkeypatch.setattr(Reading, "__init__", lambda self, *x: given.append(x[2]) or start(self, *x))
    reply = engine.generate(
        user("Why?"), Sampling(0, max_tokens=3, logit_bias={engine.encode("x")[-1]: 99}), CHAIN
    )
    text = LabelledText.given(engine.encode(user("Why?")), reply.token_ids[:1])
    spelt = Labeller(Description(SMALL).tokenizer, engine.tokenizer, 49152, 8192)(text)
    assert given == [spelt.prompt + spelt.reply]
    assert engine.has_general_drafter and not Engine.load(tiny, tiny, threads=1).has_general_drafter


def test_bench_and_chat_name_the_command_once_for_the_general_drafter(tiny, monkeypatch):
    monkeypatch.setattr("foredraft.cli.line_editor.messages", lambda *_: iter(["Hi", "Again"]))
    for command in (("bench", "--limit", 1), ("chat",)):
        for draft, mentions in ((SMALL, 1), (tiny, 0)):
            said = run_here(*command, "-m", tiny, "--draft", draft, "--max-tokens", 2, "--threads", 1).stderr
            assert said.count(f"foredraft train --model {tiny} --kind draft") == mentions


def test_answers_and_the_history_are_learnt_without_writing(models, machine, data, tmp_path, monkeypatch):
    target, answers, cache = models / "target", tmp_path / "answers.jsonl", tmp_path / "cache"
    letters = [f"--logit-bias={token}=30" for token in Description(target).tokenizer.encode("abcdefgh")]
    flags = "--input", data, "--output", answers, "--max-tokens", 24, "--keep-columns", *letters
    run_here("generate", "-m", target, "--draft", "none", "--cache-dir", cache, *flags)
    lines = [json.loads(line) for line in answers.read_text("utf-8").splitlines()]
    expected = {Exchange(line["input"]["prompt"], line["text"]) for line in lines}
    assert set(read_data(answers)[1]) == expected and len(expected) == 3
    assert expected <= set(read_history(cache, Description(target).tokenizer))

    monkeypatch.setattr(Engine, "generate_batch", None)
    for name, source in {"file": {"data": answers}, "history": {"history": True, "cache_dir": cache}}.items():
        record = distil(job_for(target, out=tmp_path / name, **source), Silent())
        assert record["kept"] and record["private"]


def test_a_data_file_gives_its_answers_and_its_open_prompts(tmp_path):
    turns = [*user("a"), {"role": "assistant", "content": [{"type": "text", "text": "b"}]}, *user("c")]
    records = [{"messages": turns}, {"format_version": 1, "id": 1, "error": "too long", "key": "k"}, "d"]
    (tmp_path / "data.json").write_text(json.dumps(records), "utf-16")
    prompts, answers = read_data(tmp_path / "data.json")
    assert ([record.messages for record in prompts], answers) == ([turns, user("d")], [Exchange("a", "b")])


def test_what_private_text_teaches_stays_private(models, machine, data, tmp_path):
    home = shutil.copytree(models / "target", tmp_path / "mine/target")
    distil(job_for(home, data, draft=str(models / "small")), Silent())
    folder = distilled.folders_for(Description(home)).private
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))
    assert Engine.load(home, "auto", threads=1).setup.draft == str(folder)

    def draft_passes(*flags):
        with as_a_command("--model", home, "--threads", 1, *flags) as server:
            body = {"speculation": {"policy": "fixed", "ngram": False}}
            reply = server.chat(user("Why?"), max_tokens=8, extra_body=body)
            return reply.choices[0].model_extra["speculation"]["drafted"]

    assert draft_passes() == 0 < draft_passes("--draft", folder)

    # It is not mistaken for a sibling, and a drafter that starts from it is private too.
    shutil.move(folder, beside := home.parent / "beside")
    assert Engine.load(home, "auto", threads=1).setup.draft is None
    assert distil(job_for(home, draft=str(beside), tokens=50, epochs=1), Silent())["private"]


def test_training_again_goes_on_from_the_drafter_and_keeps_the_better(models, machine, data, monkeypatch):
    flags = "train", "-m", models / "target", "--kind", "draft", "--data", data, "--threads", 1, "--json"
    first, second = (json.loads(run_here(*flags, "--epochs", 1).stdout) for _ in range(2))
    folder = distilled.folders_for(Description(models / "target")).private
    assert (first["draft"], second["draft"]) == (str(models / "small"), str(folder))
    kept = files_of(folder)
    monkeypatch.setattr(student, "_LEARNING_RATE", 0.0)
    assert "so nothing was saved" in run_here(*flags, "--epochs", 1, status=1).stderr
    assert files_of(folder) == kept and not (folder / "unfinished").exists()
    assert "--overwrite" in run_here(*flags, "--draft", models / "small", status=2).stderr


def test_a_full_disk_loses_neither_the_old_drafter_nor_the_run(models, machine, data, monkeypatch):
    job = job_for(models / "target", data, epochs=1)
    distil(job, Silent())
    kept = files_of(folder := distilled.folders_for(Description(models / "target")).private)

    def fail(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"cannot write .*No space left"):
        patch.setattr(distil_module, "save", fail)
        distil(job, Silent())
    assert files_of(folder) == kept
    with monkeypatch.context() as patch, pytest.raises(InputError, match="GB of disk is free"):
        patch.setattr(shutil, "disk_usage", lambda path: type("Usage", (), {"free": 1000}))
        distil(job, Silent())
    monkeypatch.setattr(DraftLesson, "loss", None)  # all that is left is to save
    assert distil(job, Silent())["kept"] and files_of(folder) != kept


@pytest.mark.thorough
def test_the_same_command_resumes_a_killed_run(models, machine, tmp_path):
    (data := tmp_path / "data.json").write_text(json.dumps(QUESTIONS * 11))
    flags = ["-m", models / "target", "--draft", models / "small", "--out", tmp_path / "out", "--data", data]
    command = [sys.executable, "-m", "foredraft", "train", "--kind", "draft", "--threads", "1", *flags]
    command += ["--epochs", "1", "--json"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not (shard := tmp_path / "out/unfinished/shard-000000.safetensors").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    shutil.copy(shard, tmp_path / "first")
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not (checkpoint := shard.with_name("checkpoint.pt")).exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert shard.read_bytes() == (tmp_path / "first").read_bytes()
    reached = torch.load(checkpoint)["curve"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Going on" in done.stderr and "Loading" not in done.stderr
    assert json.loads(done.stdout)["curve"][: len(reached)] == reached
    assert Engine.load(models / "target", tmp_path / "out").generate("hi", GREEDY, CHAIN).stats.drafted


def test_what_cannot_be_distilled_is_refused_before_anything_is_written(models, machine, deep, tmp_path):
    head, one = save_head(tmp_path / "head", random_tensors()), tmp_path / "one.txt"
    one.write_text("Why?")
    for flags, problem in {
        ("-m", models / "small"): "there is no drafter to distil",
        ("-m", deep[0], "--draft", head): "is a head",
        ("-m", models / "target", "--data", one): "two or more",
        ("-m", models / "target", "--history"): "give --cache-dir",
        ("-m", models / "target", "--history", "--cache-dir", tmp_path / "cache"): "has no history",
        ("-m", models / "target", "--out", models / "small", "--overwrite"): "holds a model",
        ("-m", models / "target", "--kind", "mtp"): "a head needs --out",
        ("-m", models / "target", "--kind", "mtp", "--history"): "need --kind draft",
    }.items():
        assert problem in run_here("train", "--kind", "draft", *flags, status=2).stderr
    assert not (tmp_path / "data").exists()

    # A prompt's length shows only once the model has loaded. The corrected file then needs no --overwrite.
    one.write_text(f"Why?\n{'x' * 600}")
    with pytest.raises(InputError, match="line 2"):
        distil(job_for(models / "target", one), Silent())
    one.write_text("Why?\nHow?")
    assert distil(job_for(models / "target", one), Silent())["curve"]


def test_a_drafter_from_a_later_release_is_passed_over(models, machine):
    folder = shutil.copytree(models / "small", distilled.folders_for(Description(models / "target")).shared)
    for version, draft in ((1, folder), (2, models / "small")):
        (folder / "training.json").write_text(
            json.dumps({"format_version": version, "kind": "draft", "private": False})
        )
        assert Engine.load(models / "target", "auto", threads=1).setup.draft == str(draft)


def test_the_digest_that_stored_drafters_are_filed_under_stays_the_same(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    matrix = np.arange(1024, dtype="<u2").reshape(32, 32).astype(np.uint8)
    save_file(
        {"b": matrix[::-1].copy(), "norm": np.ones(9, np.float32), "a": matrix},
        tmp_path / "model.safetensors",
    )
    assert distilled.weights_digest(Description(tmp_path)) == "384f231eb0221d96"


@pytest.mark.slow
def test_the_general_drafter_learns_how_granite_writes(tmp_path):
    model = "ibm-granite/granite-4.0-350m"
    record = distil(Job(model, tmp_path, kind="draft", draft=SMALL, tokens=18000, epochs=1), Silent())
    assert record["kept"] and Path(tmp_path, "README.md").exists()

    def rounds(draft):
        replies = Engine.load(model, draft).generate_batch(SHORT_PROMPTS, Sampling(0, max_tokens=64), CHAIN)
        return sum(reply.stats.rounds for reply in replies)

    assert rounds(tmp_path) < rounds(SMALL)
