"""The real Codex, Claude Code and opencode against the server. scripts/test-agents runs these.

No model that a test can afford is able to drive an agent. So the model is a tiny random Qwen3.5, with that
family's template, and its replies are scripted. They still pass through the engine, the cache and the parser.
"""

import json
import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from itertools import pairwise

import pytest
import tokenizers
from PIL import Image
from support import ROOT, byte_tokenizer
from support.architectures import make_family
from support.scripted import scripting
from support.serving import KEY
from support.templates import source_of

from foredraft import Engine

pytestmark = pytest.mark.slow

TASK = "Make hello.py greet the world, and run it."
PATCH = "*** Begin Patch\n*** Update File: hello.py\n@@\n"
PATCH += "-print('Hello, moon')\n+print('Hello, world')\n*** End Patch"
RUN = "python3 hello.py > said.txt"
MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("scripts/test-agents runs these, with no network but loopback")
    folder, pipeline = tmp_path_factory.mktemp("model"), byte_tokenizer()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=6000,
        special_tokens=["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    pipeline.train([str(path) for path in sorted(ROOT.glob("docs/*.md"))], trainer)
    pipeline.add_tokens(MARKUP)
    sizes = {
        "vocab_size": pipeline.get_vocab_size(),
        "num_attention_heads": 2,
        "max_position_embeddings": 65536,
    }
    make_family(folder, "qwen3_5_text", **sizes)
    pipeline.save(str(folder / "tokenizer.json"))
    settings = {"chat_template": source_of("Qwen3.5-4B"), "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")
    return folder


def call(function, **arguments):
    written = {key: own if isinstance(own, str) else json.dumps(own) for key, own in arguments.items()}
    listed = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in written.items())
    made = f"<tool_call>\n<function={function}>\n{listed}</function>\n</tool_call>"
    return f"I need {function}.\n</think>\n\n{made}"


def say(text):
    return f"That is all.\n</think>\n\n{text}"


class Agent:
    """Has an empty home, a scratch folder, none of our variables, and telemetry and updates turned off."""

    program, model = "", "m"

    def __init__(self, folder):
        if not (path := shutil.which(self.program)):
            pytest.skip(f"needs {self.program}")
        self.path, self.home, self.work = path, folder / "home", folder / "work"
        self.home.mkdir(), self.work.mkdir()
        self.file, self.picture = self.work / "hello.py", self.work / "chart.png"
        self.file.write_text("print('Hello, moon')\n# <|im_end|>\n", encoding="utf-8")
        Image.new("RGB", (64, 64), "red").save(self.picture)

    def run(self, url, question, resume=False):
        arguments, variables = self.command(url, question, resume)
        environment = {"PATH": os.environ["PATH"], "HOME": str(self.home), "DO_NOT_TRACK": "1", **variables}
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run([self.path, *arguments], cwd=self.work, env=environment, timeout=180, **streams)
        return done.stdout.decode(errors="replace")


class Codex(Agent):
    program, more_settings = "codex", ()

    def command(self, url, question, resume):
        settings = [
            "model_provider='foredraft'",
            "model_providers.foredraft.name='foredraft'",
            f"model_providers.foredraft.base_url='{url}/v1'",
            "model_providers.foredraft.env_key='FOREDRAFT_API_KEY'",
            "sandbox_mode='workspace-write'",
            "analytics.enabled=false",
            "feedback.enabled=false",
            "otel.metrics_exporter='none'",
            "check_for_update_on_startup=false",
            *self.more_settings,
        ]
        flags = [
            "--skip-git-repo-check",
            "-m",
            self.model,
            *(own for text in settings for own in ("-c", text)),
        ]
        return ["exec", *["resume", "--last"] * resume, *flags, question], {"FOREDRAFT_API_KEY": KEY}

    def reads(self, path):
        return call("exec_command", cmd=f"cat {path.name}")

    def steps(self):
        return [
            self.reads(self.file),
            call("view_image", path=str(self.picture)),
            call("goals.get_goal"),
            call("exec_command", cmd=f"apply_patch <<'END'\n{PATCH}\nEND"),
            call("exec_command", cmd=RUN),
        ]


class CodexWithCustomTools(Codex):
    """For the name of one of OpenAI's own models, it offers one custom tool, which runs JavaScript."""

    model = "gpt-6.3-astra"

    def steps(self):
        return [
            call("exec", input="text(await tools.exec_command({cmd: 'cat hello.py'}))"),
            call("exec", input=f"image(await tools.view_image({{path: {json.dumps(str(self.picture))}}}))"),
            call("collaboration.spawn_agent", task_name="count", message="SUBTASK", fork_turns="none"),
            call("collaboration.wait_agent", timeout_ms=60000),
            call("exec", input=f"text(await tools.apply_patch({json.dumps(PATCH)}))"),
            call("exec", input=f"text(await tools.exec_command({{cmd: '{RUN}'}}))"),
        ]


class ClaudeCode(Agent):
    program = "claude"

    def command(self, url, question, resume):
        off = ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER")
        variables = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": KEY, **dict.fromkeys(off, "1")}
        flags = ["--model", self.model, "--allowedTools", "Read,Edit,Bash,Agent", *["--continue"] * resume]
        return ["-p", question, *flags], variables

    def reads(self, path):
        return call("Read", file_path=str(path))

    def steps(self):
        return [
            self.reads(self.file),
            self.reads(self.picture),
            call("ToolSearch", query="select:CronList"),
            call("CronList"),
            call("Agent", description="Count", prompt="SUBTASK", run_in_background=False),
            call("Edit", file_path=str(self.file), old_string="moon", new_string="world"),
            call("Bash", command=RUN),
        ]


class Opencode(Agent):
    program = "opencode"

    def command(self, url, question, resume):
        options = {"baseURL": f"{url}/v1", "apiKey": KEY}
        provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {self.model: {}}}
        config = {
            "model": f"foredraft/{self.model}",
            "provider": {"foredraft": provider},
            "share": "disabled",
        }
        off = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
        variables = {f"OPENCODE_DISABLE_{name}": "1" for name in off}
        return ["run", *["--continue"] * resume, question], variables | {
            "OPENCODE_CONFIG_CONTENT": json.dumps(config)
        }

    def reads(self, path):
        return call("read", filePath=str(path))

    def steps(self):
        return [
            self.reads(self.file),
            self.reads(self.picture),
            call("task", description="Count", prompt="SUBTASK", subagent_type="general"),
            call("edit", filePath=str(self.file), oldString="moon", newString="world"),
            call("bash", command=RUN),
        ]


@contextmanager
def serving(model, agent, steps, **options):
    """The task's requests get the steps in turn, and are kept in `turns`. Titles and subagents get words."""

    def reply(prompt):
        if TASK not in prompt or "<tools>" not in prompt or not steps:
            return say("SIDE ANSWER")
        server.turns.append((server.requests[-1], prompt))
        return steps.pop(0)

    engine = Engine.load(model, threads=1, **options)
    with engine, scripting(engine, engine.tokenizer.end_token) as server:
        server.turns = []
        server.says(reply, template=None)
        yield server


@pytest.mark.parametrize("kind", [Codex, CodexWithCustomTools, ClaudeCode, Opencode])
def test_an_agent_reads_edits_and_runs_a_file_and_reuses_the_cache(model, tmp_path, kind):
    agent = kind(tmp_path)
    steps = [*agent.steps(), say("It greets the world."), say("You are welcome.")]
    steps[0] = steps[0].replace("\n</think>\n", "") + "\n</think>"  # a call inside the reasoning
    count = len(steps)
    with serving(model, agent, steps) as server:
        assert "It greets the world." in agent.run(server.url, TASK)
        assert "You are welcome." in agent.run(server.url, "Thank you.", resume=True)
        refused = server.metric("foredraft_requests_total", "refused")
    assert (agent.work / "said.txt").read_text(encoding="utf-8") == "Hello, world\n"
    assert (len(server.turns), refused) == (count, 0)
    last = server.turns[-1][1]
    assert "Hello, moon" in last and "cannot see" in last.replace("does not support image", "cannot see")
    assert ("SIDE ANSWER" in last) == (kind is not Codex)
    stats = [request.stats for request, _ in server.turns]
    shares = [now.cached_tokens / before.prompt_tokens for before, now in pairwise(stats)]
    print("first request:", stats[0].prompt_tokens, "tokens; reused:", *(f"{share:.1%}" for share in shares))
    assert min(shares) >= 0.95


@pytest.mark.parametrize("kind", [Codex, ClaudeCode, Opencode])
def test_a_cache_that_is_too_small_names_its_flag(model, tmp_path, kind):
    agent = kind(tmp_path)
    with serving(model, agent, [], cache_tokens=4096) as server:
        assert "--cache-tokens" in agent.run(server.url, TASK)


@pytest.mark.parametrize("kind", [Codex, ClaudeCode, Opencode])
def test_an_agent_compacts_a_history_that_outgrows_the_context(model, tmp_path, kind):
    """Each reads long files until the server refuses. Only Codex has to be told the context's length."""
    agent, compacted = kind(tmp_path), []
    agent.more_settings = ["model_context_window=28000"]
    agent.file.write_text("".join(f"x{line} = {line**3}\n" for line in range(400)), encoding="utf-8")
    reads = iter(range(20))

    def reply(prompt):
        instruction = prompt.rpartition("<|im_start|>user")[2].lower()
        if "summary" in instruction and "SUMMARY" not in prompt and len(server.requests) > 2:
            compacted.append(prompt)
            return say("<summary>SUMMARY</summary>")
        if "SUMMARY" in prompt or "<tools>" not in prompt:
            return say("It fits again." if "SUMMARY" in prompt else "A title")
        shutil.copy(agent.file, copy := agent.work / f"part{next(reads)}.py")
        return agent.reads(copy)

    with serving(model, agent, [], cache_tokens=28000) as server:
        server.says(reply, template=None)
        said = agent.run(server.url, TASK)
    assert compacted and "It fits again." in said, said
