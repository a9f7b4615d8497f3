"""A whole drafter: after a capital letter, it guesses the next. Run it with `python alphabet_drafter.py`."""

from itertools import pairwise
from string import ascii_uppercase

from foredraft import Drafter, Engine, Frontier, Guess, Sampling, Speculation


class Alphabet(Drafter):
    name = "alphabet"

    def __init__(self) -> None:
        self.following: dict[int, int] = {}

    def propose(self, frontier: Frontier) -> list[Guess | None]:
        tokens = [self.following.get(node.token) for _tree, nodes in frontier for node in nodes]
        return [None if token is None else Guess([token], [0.9]) for token in tokens]


alphabet = Alphabet()
engine = Engine.load("HuggingFaceTB/SmolLM2-135M-Instruct", draft=alphabet)
alphabet.following = dict(pairwise(engine.encode(" " + " ".join(ascii_uppercase))))

prompt, sampling = "A B C D E F", Sampling(temperature=0, max_tokens=12)
reply = engine.generate(prompt, sampling)
plain = engine.generate(prompt, sampling, Speculation(policy="off"))
print(f"{reply.text!r} took {reply.stats.rounds} rounds, and {plain.stats.rounds} without drafts")
