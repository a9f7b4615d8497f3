"""Draft models whose tokenizer or chat template is not the target's."""

import shutil
from datetime import date

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import MEDIUM, PLAIN, SHORT_PROMPTS, SMALL, byte_tokenizer, save_model
from support.toy import FixedCosts, ToyEngine, ToyTarget
from support.vocabularies import permute_ids, sentencepiece_tokenizer
from tokenizers import decoders

from foredraft import Engine, Sampling, Speculation
from foredraft.decoding.protocols import common_prefix
from foredraft.drafters.translated import correction
from foredraft.drafters.translated.drafter import TranslatedDrafter
from foredraft.text.spelling import Spelling
from foredraft.text.tokenizer import Tokenizer, TokenizerParts
from foredraft.text.turn_marks import retell, turn_marks

TREE = Speculation("fixed", width=2, ngram=False)


CHAIN = Speculation("fixed")
CHATML = (
    "{% if messages[0].role != 'system' %}<|system\nBe kind.|>\n{% endif %}"
    "{% for m in messages %}<|{{ m.role }}\n{{ m.content }}|>\n{% endfor %}<|assistant\n\n"
)
TEMPLATES = {
    "turns": "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant: ",
    "a default system message": (
        "{% if messages[0].role != 'system' %}[system]Think hard.[end]{% endif %}"
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}[end]{% endfor %}[assistant]"
    ),
    "brackets": (
        "<s>{% for m in messages %}{% if m.role == 'system' %}[SYS]{{ m.content }}[/SYS]"
        "{% elif m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %} {{ m.content }}</s>{% endif %}"
        "{% endfor %}"
    ),
}


def wrapped(pipeline, template=None):
    return Tokenizer(TokenizerParts(pipeline, {}, template))


def of_pieces(pieces):
    """It splits a text into as few pieces as it can."""
    pipeline = tokenizers.Tokenizer(
        tokenizers.models.Unigram([(piece, -1.0) for piece in [*pieces, "?"]], len(pieces))
    )
    pipeline.decoder = decoders.Fuse()
    return wrapped(pipeline)


@pytest.mark.parametrize("pipeline", [byte_tokenizer, sentencepiece_tokenizer])
def test_any_part_of_a_text_is_spelt_exactly(pipeline):
    spelling, text = Spelling(wrapped(pipeline())), " a語\n\n<s> ab  naïve\n".encode()
    for start in range(len(text)):
        for end in range(start, len(text) + 1):
            assert spelling.join(spelling.split(text[start:end])) == text[start:end]
    assert spelling[spelling.tokenizer.id_of("<s>")] == spelling[9999] == b""


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Rhyme."}]])
def test_a_conversation_is_retold_as_the_drafters_template_renders_it(name, system):
    theirs, own = wrapped(byte_tokenizer(), TEMPLATES[name]), wrapped(byte_tokenizer(), CHATML)
    turns = zip(["user", "assistant", "user"], ["Why?", "Because.\n\nSo.", "And?"], strict=True)
    messages, marks = (
        system + [{"role": role, "content": text} for role, text in turns],
        map(turn_marks, (theirs, own)),
    )
    text = theirs.render_chat(messages, {}) + " Well"[name != "brackets" :]
    assert retell(text, *(marks := list(marks))) == own.render_chat(messages, {}) + "Well"
    assert retell("Once upon a time", *marks) == "Once upon a time"


@pytest.mark.parametrize("form", ["%d %B %Y", "%a, %d %b %Y", "%Y-%m-%d"])
def test_a_default_system_message_is_known_on_any_day(form):
    template = TEMPLATES["a default system message"].replace("Think hard.", "It is {{ strftime_now(FORM) }}.")
    theirs = wrapped(byte_tokenizer(), template.replace("FORM", repr(form)))
    own, question = wrapped(byte_tokenizer(), CHATML), [{"role": "user", "content": "Why?"}]
    for day in (date(1999, 12, 31), date(2100, 5, 1)):
        text = theirs.render_chat(question, {"strftime_now": day.strftime})
        assert str(day.year) in text
        assert retell(text, turn_marks(theirs), turn_marks(own)) == own.render_chat(question, {})


def reciting(pieces, text, seen=None):
    """Logits for a text that repeats for ever, from a model that knows only its own way of splitting it."""
    usual = of_pieces(pieces).encode(text * 2)

    def logits(tokens):
        if seen is not None:
            seen.append(list(tokens))
        place = max(range(len(usual) // 2, len(usual)), key=lambda at: shared_end(usual[:at], tokens))
        return [9.0 * (token == usual[place]) - token / 99 for token in range(len(pieces))]

    return logits


def shared_end(a, b):
    return common_prefix(a[::-1], b[: -len(a) - 1 : -1])


def pair(own, theirs, text, seen=None, context=2000, **options):
    """A draft model and an engine, which recite the same text in different tokens."""
    model = ToyTarget(reciting(own, text, seen), len(own), **options)
    model.context_length = context
    drafter = TranslatedDrafter(model, FixedCosts(0.05, 0.001, 0), of_pieces(own), of_pieces(theirs))
    return model, ToyEngine(ToyTarget(reciting(theirs, text), len(theirs)), [drafter])


TEXT = " the lighthouse is on.\n"
SHORT = [" the", " l", "ight", "house", " is", " on", ".", "\n"]
LONG = [".\n", " lighthouse", " the", " is", " on", *SHORT[1:4], ".", "\n"]


@pytest.mark.parametrize(("own", "theirs"), [(SHORT, LONG), (LONG, SHORT)], ids=["joined", "split"])
def test_every_guess_is_right_whichever_has_the_longer_tokens(own, theirs):
    seen = []
    _, engine = pair(own, theirs, TEXT, seen)
    request = engine.add(of_pieces(theirs).encode(TEXT * 2), Sampling(0, max_tokens=21), CHAIN)
    request.cache_salt = -1  # so that no correction is learnt, which would hide a fault
    while not request.over:
        engine.core.step()
    assert request.error is None and request.stats.tokens_per_round == 5
    # Only the last word may be split in another way than the draft model's own.
    assert all(tokens[:-2] == of_pieces(own).encode(TEXT * 9)[: len(tokens) - 2] for tokens in seen)


def test_the_price_of_a_call_soon_follows_the_passes_that_it_takes():
    _, engine = pair(SHORT, LONG, " lighthouse")
    drafter, prompt = engine.drafters[0], of_pieces(LONG).encode(" lighthouse" * 2)
    one_pass = drafter.cost(1, 0)
    stats = engine.generate(prompt, Sampling(0, max_tokens=21), Speculation("fixed", depth=1)).stats
    passes = stats.draft_passes / stats.rounds
    assert stats.rounds == 10 and passes >= 2
    assert drafter.cost(1, 0) / one_pass == pytest.approx(passes, rel=0.2)


def test_the_targets_habits_are_learnt_for_each_tenant_but_not_from_private_requests(monkeypatch):
    def tokens_a_round(tenant, salt=0):
        request = engine.add([0], Sampling(0, max_tokens=9), CHAIN)
        request.tenant, request.cache_salt = tenant, salt
        while not request.over:
            engine.core.step()
        return request.stats.tokens_per_round

    model, engine = pair(LONG, SHORT, TEXT)
    model.logits_after = lambda tokens: [-token / 9 for token in range(len(LONG))]
    unlearnt = tokens_a_round(1, -1)
    assert [tokens_a_round(1, -1), tokens_a_round(1)] == [unlearnt] * 2 and unlearnt < 2
    assert max(tokens_a_round(1) for _ in range(3)) == 4 and tokens_a_round(2) == unlearnt
    monkeypatch.setattr(correction, "MAX_COUNTS", 50)
    for tenant in range(3, 9):
        tokens_a_round(tenant)
    assert sum(map(len, engine.drafters[0]._correction._counts.values())) <= 50


@settings(max_examples=40)
@given(
    prompts=st.lists(st.lists(st.integers(0, 7), min_size=1, max_size=9) | st.just([1] * 300), max_size=4),
    context=st.sampled_from([8, 24, 2000]),
    capacity=st.sampled_from([40, 10**6]),
    trees=st.booleans(),
    acceptance=st.sampled_from(["exact", "rejection"]),
    letters=st.booleans(),
)
def test_the_draft_models_limits_hold_however_long_the_spelling(
    prompts, context, capacity, trees, acceptance, letters
):
    seen, pieces = [], (sorted(set(TEXT)), LONG) if letters else (LONG, SHORT)
    model, engine = pair(*pieces, TEXT, seen, context, capacity=capacity, scores_trees=trees)
    sampling = Sampling(0 if acceptance == "rejection" else 4, seed=1, max_tokens=7)
    speculation = Speculation("fixed", width=3, acceptance=acceptance)
    requests = [engine.add(prompt, sampling, speculation) for prompt in prompts]
    for _ in range(30):
        engine.core.step()
    assert [r.output for r in requests] == [engine.generate(p, sampling, PLAIN).token_ids for p in prompts]
    assert all(len(tokens) <= context for tokens in seen) and not model.index.live


def test_a_model_with_its_ids_permuted_drafts_as_well_as_before(tiny, tiny_copy, monkeypatch):
    monkeypatch.setattr(correction, "MAX_COUNTS", 0)
    permute_ids(tiny_copy)
    options = {"threads": 1, "weights": "bf16", "draft_weights": "bf16"}
    same, permuted = Engine.load(tiny, tiny, **options), Engine.load(tiny, tiny_copy, **options)
    for temperature in (0, 0.7, 0):  # the last finds its prompt in the prefix cache
        specials = dict.fromkeys(range(3), -100)  # they have no text to be matched by
        sampling = Sampling(temperature, seed=1, max_tokens=40, logit_bias=specials)
        before, after = (engine.generate("naïve <s>語 " * 5, sampling, TREE) for engine in (same, permuted))
        assert after.token_ids == before.token_ids and after.drafted_by == before.drafted_by
        assert after.stats.tokens_per_round > 2


def test_a_draft_model_that_needs_pytorch_leaves_the_target_native(tiny, tmp_path):
    config = transformers.GPT2Config(
        vocab_size=259, n_embd=16, n_layer=1, n_head=2, n_positions=32, bos_token_id=0
    )
    save_model(transformers.AutoModelForCausalLM, config, tmp_path)
    sentencepiece_tokenizer().save(str(tmp_path / "tokenizer.json"))
    engine, sampling = (
        Engine.load(tiny, tmp_path, threads=1),
        Sampling(seed=1, max_tokens=30, ignore_eos=True),
    )
    reply = engine.generate("ab " * 20, sampling, TREE)
    assert engine.setup.backend == "native" and reply.stats.drafted_by["model"] > 30
    assert reply.token_ids == Engine.load(tiny, threads=1).generate("ab " * 20, sampling, PLAIN).token_ids


@pytest.mark.slow
def test_smollm2_with_its_ids_permuted_keeps_its_tokens_a_round(tmp_path):
    shutil.copytree(Engine.load(SMALL).checkpoint.description.source.folder, tmp_path, dirs_exist_ok=True)
    permute_ids(tmp_path)
    sampling, rounds = Sampling(0, max_tokens=48), []
    for draft in (SMALL, tmp_path):
        replies = Engine.load(MEDIUM, draft).generate_batch(SHORT_PROMPTS[:4], sampling, TREE)
        rounds.append(sum(reply.stats.rounds for reply in replies))
    print("rounds:", rounds)
    assert rounds[0] >= 0.95 * rounds[1]


@pytest.mark.slow
def test_gpt2_drafts_for_smollm2():
    engine, sampling = Engine.load(MEDIUM, "openai-community/gpt2"), Sampling(0, max_tokens=48)
    reply = engine.generate(SHORT_PROMPTS[0], sampling, TREE)
    assert reply.token_ids == engine.generate(SHORT_PROMPTS[0], sampling, PLAIN).token_ids
    assert reply.stats.tokens_per_round > 1.3
