"""The tree of guesses that one request drafts in one round."""

from foredraft.decoding.node import RECENT_TOKENS, Node
from foredraft.decoding.protocols import Handle, Rows
from foredraft.decoding.request import Request


class Tree:
    """Its root is the request's newest token, which the target has yet to score."""

    def __init__(self, request: Request, max_depth: int, max_width: int, max_rows: int) -> None:
        self.request = request
        self.max_width, self.max_rows = max_width, max_rows
        # Rejection sampling must verify whatever it draws.
        self.prunable = request.speculation.policy == "auto" and request.speculation.acceptance != "rejection"
        limits = {"depth": max_depth, "max_rows": max_rows - 1, "length": request.draft_room}
        self._deepest = min(limits, key=limits.__getitem__)
        self.max_depth = limits[self._deepest]
        self.root = Node(tuple(request.tokens[-RECENT_TOKENS:]))
        self.root.ended = None if self.max_depth else self._deepest
        self.nodes = [self.root]  # parents before children
        self.rows: list[Node] = []  # the nodes to verify, once `settle` has chosen them

    def add(self, parent: Node, token: int) -> Node:
        child = parent.children[token] = Node((*parent.recent[1 - RECENT_TOKENS :], token), parent)
        if token in self.request.end_tokens:
            child.ended = "end_token"
        elif child.depth == self.max_depth:
            child.ended = self._deepest
        self.nodes.append(child)
        return child

    def update_chances(self) -> None:
        for node in self.nodes:
            if node.parent:
                node.chance = node.parent.chance * node.conditional

    def settle(self, chosen: set[Node]) -> None:
        """Lays out the chosen nodes depth first, so that the likeliest path needs no moving in the cache."""
        stack = [self.root]
        while stack:
            node = stack.pop()
            node.row = len(self.rows)
            self.rows.append(node)
            stack += sorted(filter(chosen.__contains__, node.children.values()), key=lambda n: n.chance)

    def to_rows(self, sequence: Handle) -> Rows[Handle]:
        parents = [-1, *(node.parent.row or 0 for node in self.rows if node.parent)]
        tokens, images = [node.token for node in self.rows], self.request.images_after(sequence.length)
        hot = self.request.speculation.acceptance == "hot" and len(tokens) > 1
        wanted, length = range(len(tokens)), len(self.request.tokens)
        return Rows(sequence, tokens, parents, wanted, images=images, hot=hot, text_length=length)
