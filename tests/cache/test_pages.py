from hypothesis import given
from hypothesis import strategies as st

from foredraft.cache.pages import PageTable

SLOTS, PAGES = 4, 12
texts = st.lists(st.integers(0, 1), max_size=14)


@given(
    st.lists(
        st.tuples(st.sampled_from(["open", "open", "write", "release"]), texts, st.integers(0, 9)),
        max_size=40,
    )
)
def test_every_sequence_always_reads_its_own_tokens(actions):
    memory = [[None] * SLOTS for _ in range(PAGES)]
    table = PageTable(PAGES, SLOTS, lambda source, copy: memory.__setitem__(copy, list(memory[source])))
    live = []
    for action, tokens, pick in actions:
        if action == "open":
            live.append(table.open(tokens))
            assert live[-1].tokens == tokens[: live[-1].length]
            tokens, pick = tokens[live[-1].length :], -1
        if live and action == "release":
            table.release(live.pop(pick % len(live)))
        elif live and table.reserve(sequence := live[pick % len(live)], sequence.length + len(tokens)):
            for slot, token in enumerate(tokens, sequence.length):
                sequence.tokens.append(token)
                memory[sequence.pages[slot // SLOTS]][slot % SLOTS] = tuple(sequence.tokens)
        for known in (*live, *table.retired):
            held = [memory[known.pages[slot // SLOTS]][slot % SLOTS] for slot in range(known.length)]
            assert held == [tuple(known.tokens[: slot + 1]) for slot in range(known.length)]
    for sequence in live:
        table.release(sequence)
    assert table.reserve(table.open([]), PAGES * SLOTS)


def test_a_request_that_cannot_fit_evicts_nothing():
    table = PageTable(PAGES, SLOTS, lambda *pages: None)
    finished, running = table.open([]), table.open([])
    assert table.reserve(finished, 8) and table.reserve(running, 32)
    finished.tokens = [1] * 8
    table.release(finished)
    assert not table.reserve(table.open([]), 20)
    assert table.open([1] * 8).length == 8
