"""Tool calls and reasoning: parsed from any pieces, and served for templates of each convention."""

import json
from contextlib import contextmanager

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from serving import in_a_thread
from support import TEMPLATE, byte_tokenizer, make_checkpoint, user

from foredraft import Engine
from foredraft.decoding.sampler import Sampler
from foredraft.server.reply_parser import MARKERS, PYTHON_TAG, Piece, ReplyParser

TRICKY = '{"text": "a </tool_call> \\"arguments\\": é", "n": 1.10}'
TWO_CALLS = (
    f'<tool_call>\n{{"name": "say", "arguments": {TRICKY}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>'
)
CALLS = [Piece("call", TRICKY, "say"), Piece("call", "{}", "wait")]


def parse(pieces, tools=("say", "wait"), thinking=False):
    parser, merged = ReplyParser(tools, thinking), []
    for piece in [found for text in pieces for found in parser.push(text)] + parser.push("", last=True):
        if merged and merged[-1].kind == piece.kind != "call":
            piece = Piece(piece.kind, merged.pop().text + piece.text)
        merged.append(piece)
    return merged


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (TWO_CALLS, CALLS),
        (
            f"<think>\nHm.\n</think>\n\nSure. {TWO_CALLS}",
            [("reasoning", "Hm.", ""), ("content", "Sure.", ""), *CALLS],
        ),
        (f'<tool_call>[{{"name": "say", "arguments": {TRICKY}}}, {{"name": "wait"}}]</tool_call>', CALLS),
        (
            f'{PYTHON_TAG}{{"name": "say", "parameters": {TRICKY}}}; {{"name": "wait", "parameters": {{}}}}',
            CALLS,
        ),
        ("<think>cut off </thi", [("reasoning", "cut off </thi", "")]),
        ('<tool_call>{"name": "say", "arguments": {"te', None),
        ('A <tool_call>{"name": "other", "arguments": {}}</tool_call> b ', None),
        ('<tool_call>{"name": "say", "arguments": {"n": NaN}}</tool_call>', None),
        ('{"name": "say"}', None),
        (" \n<thin air, and <think> later ", None),
    ],
)
def test_pieces_of_any_size_give_the_same(text, expected):
    for size in (*range(1, 17), len(text)):
        assert parse([text[at : at + size] for at in range(0, len(text), size)]) == (
            expected or [("content", text, "")]
        )


FRAGMENTS = [*MARKERS, PYTHON_TAG, '{"name": "wait", "arguments": {}}', *'{}[]"<; \n1a', "</", "tool_call>"]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join), st.booleans())
def test_no_text_depends_on_where_its_pieces_end(text, thinking):
    assert parse(text, thinking=thinking) == parse([text], thinking=thinking)
    if "<think>" not in text:
        assert "".join(piece.text for piece in parse(text, tools=())) == text


TURNS = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}"
    "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments.n }}]{% endfor %}"
    "</s>{% endfor %}"
)
NAMES = "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}"
TAGGED = NAMES + "in <tool_call> tags" + TURNS + "<s>assistant:"
THINKING = (
    TAGGED + "{% if enable_thinking is false %}<think></think>{% elif enable_thinking %}<think>\n{% endif %}"
)
LLAMA3 = "<|start_header_id|>" + NAMES + TURNS
SAY = {"properties": {"text": {"type": "string"}, "n": {"type": "number"}}, "required": ["text"]}
TOOLS = [
    {"type": "function", "function": {"name": "say", "parameters": SAY}},
    {"type": "function", "function": {"name": "wait"}},
]
STRICT = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]


@contextmanager
def scripted(folder, template, monkeypatch, markers="text"):
    """A server whose model writes what the test says, for as long as the grammar lets it."""
    make_checkpoint(folder, vocab_size=270, max_position_embeddings=2048)
    tokenizer = byte_tokenizer()
    if markers != "text":
        tokenizer.add_tokens([tokenizers.AddedToken(m, special=markers == "special") for m in MARKERS])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    engine, script, prompts = Engine.load(folder, threads=1), [], []
    start = engine.core.add
    monkeypatch.setattr(
        engine.core, "add", lambda request: prompts.append(list(request.tokens)) or start(request)
    )

    def choose(sampler, scores, row):
        token, allowed = script[sampler.position], sampler.allowed()
        return token if allowed is None or allowed[token] else 2

    def reply(text, messages=None, **options):
        """The content, reasoning and calls, which a stream in rounds of any length must agree with."""
        script[:] = [*engine.tokenizer.encode(text), 2]
        options["prediction"] = {"type": "content", "content": text}
        (choice,) = server.chat(messages or user("hi"), **options).choices
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
        whole = choice.message.content or "", choice.message.model_extra.get("reasoning_content", ""), calls
        assert choice.finish_reason == ("tool_calls" if calls else "stop")
        for depth in (0, 4, 15):
            extra = options.get("extra_body", {}) | {"speculation": {"policy": "fixed", "depth": depth}}
            stream = server.chat(messages or user("hi"), **options | {"extra_body": extra}, stream=True)
            deltas = [chunk.choices[0].delta for chunk in stream]
            streamed = [call for delta in deltas for call in delta.tool_calls or ()]
            assert [call.index for call in streamed] == list(range(len(calls)))
            assert whole == (
                "".join(delta.content or "" for delta in deltas),
                "".join(delta.model_extra.get("reasoning_content", "") for delta in deltas),
                [(call.function.name, call.function.arguments) for call in streamed],
            )
        reply.prompt = tokenizer.decode(prompts[-1], skip_special_tokens=False)
        return whole

    monkeypatch.setattr(Sampler, "choose", choose)
    with in_a_thread(engine) as server:
        yield reply


def history():
    call = {"id": "1", "type": "function", "function": {"name": "say", "arguments": '{"n": 7}'}}
    results = [{"role": "tool", "tool_call_id": "1", "content": text} for text in ("said", "twice")]
    return [*user("hi"), {"role": "assistant", "content": None, "tool_calls": [call]}, *results]


@pytest.mark.parametrize("markers", ["text", "added", "special"])
def test_the_tagged_convention_with_reasoning(tmp_path, monkeypatch, markers):
    text = TWO_CALLS.replace("a </tool_call> ", "")
    calls = [("say", TRICKY.replace("a </tool_call> ", "")), ("wait", "{}")]
    with scripted(tmp_path, THINKING, monkeypatch, markers) as reply:
        for tools, choice in ((TOOLS, "auto"), (STRICT, "auto"), (TOOLS, "required")):
            assert reply(f"<think>Hm</think>\n{text}", tools=tools, tool_choice=choice) == ("", "Hm", calls)
        assert reply(text, tools=TOOLS, parallel_tool_calls=False)[2] == calls[:1]
        assert reply(f"So: {text}", tools=STRICT) == ("So:", "", calls)
        assert reply(text.replace("1.10", "true"), tools=STRICT)[2] == []
        assert reply("Words", tools=TOOLS, tool_choice="required") == ("", "", [])
        assert reply("Words", history(), tools=STRICT) == ("Words", "", [])
        assert reply.prompt.startswith("say wait ") and "assistant: [say 7]</s><s>tool: said" in reply.prompt

        shape = {"response_format": {"type": "json_object"}}
        opened, closed = ({"chat_template_kwargs": {"enable_thinking": on}} for on in (True, False))
        assert reply('Hm {\n</think>\n\n{"a": 1}', extra_body=opened, **shape) == ('{"a": 1}', "Hm {", [])
        assert reply("<think>Hm</think>{}", extra_body=closed, **shape) == ("", "", [])


def test_the_llama_3_convention(tmp_path, monkeypatch):
    text = f'{{"name": "say", "parameters": {TRICKY}}}'
    with scripted(tmp_path, LLAMA3, monkeypatch) as reply:
        for tools, choice in ((TOOLS, "auto"), (STRICT, "auto"), (TOOLS, TOOLS[0])):
            assert reply(text, tools=tools, tool_choice=choice) == ("", "", [("say", TRICKY)])
        assert reply(text, tools=TOOLS, tool_choice=TOOLS[1])[2] == []
        assert reply(text, tools=TOOLS, tool_choice="none") == (text, "", [])
        assert reply("Words", tools=STRICT) == ("Words", "", [])


@pytest.mark.parametrize("takes_system", [True, False])
def test_a_template_that_ignores_tools_is_told_of_them(tmp_path, monkeypatch, takes_system):
    refusal = "" if takes_system else "{{ raise_exception('no') if messages[0].role == 'system' }}"
    with scripted(tmp_path, refusal + TEMPLATE, monkeypatch) as reply:
        assert reply(TWO_CALLS, history(), tools=TOOLS)[2] == [(call.name, call.text) for call in CALLS]
    assert (
        reply.prompt.startswith("<s>system" if takes_system else "<s>user: hi")
        and json.dumps(SAY) in reply.prompt
    )
    assert 'assistant: <tool_call>\n{"name": "say", "arguments": {"n": 7}}' in reply.prompt
    assert "user: <tool_response>\nsaid\n</tool_response>\n<tool_response>\ntwice" in reply.prompt
