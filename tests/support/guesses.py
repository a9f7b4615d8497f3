"""Records what a drafter guesses."""


def record_guesses(engine):
    drafter, seen = engine.drafters[-1], []
    propose = drafter.propose

    def recording(frontier):
        guesses = propose(frontier)
        places = [
            (list(tree.request.tokens), list(node.path())) for tree, nodes in frontier for node in nodes
        ]
        seen.extend(zip(places, guesses, strict=True))
        return guesses

    drafter.propose = recording
    return seen
