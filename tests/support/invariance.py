"""Checks that a row has the same bits whatever accompanies it."""

import numpy as np

from foredraft.decoding.protocols import Rows
from support import (
    prefill_logits,
)

TOKENS = np.random.default_rng(0).integers(0, 259, 100).tolist()


def assert_rows_are_independent(alone, together, tokens):
    """One token at a time on `alone`, against a prefill, and a tree in a batch, on `together`."""
    sequence, singly = alone.open([]), []
    alone.reserve(sequence, len(tokens))
    for token in tokens:
        singly.append(alone.extend([Rows.chain(sequence, [token], [0])]).logits(0))
        alone.keep(sequence, [0])
    assert np.array_equal(prefill_logits(together, tokens), singly)

    main, other = together.open([]), together.open([])
    together.reserve(main, 100), together.reserve(other, 100)
    together.extend([Rows.chain(main, tokens[:27])])
    together.keep(main, range(27))
    tree, parents, path = [], [], []
    for token in tokens[27:35]:  # a wrong sibling comes first at each level
        parents += [path[-1] if path else -1] * 2
        tree += [5, token]
        path.append(len(tree) - 1)
    scores = together.extend([Rows.chain(other, tokens[:5], [4]), Rows(main, tree, parents, path)])
    assert np.array_equal([scores.logits(row) for row in range(9)], [singly[4], *singly[27:35]])
    together.keep(main, path)
    assert np.array_equal(together.extend([Rows.chain(main, [tokens[35]], [0])]).logits(0), singly[35])
    together.release(main), together.release(other)
