"""For each kind of draft: how it is checked against the target, sized, opened and loaded."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from foredraft.backends.backend import Backend, HeadTensors, Loadable
from foredraft.cache.paged import hot_vocabulary
from foredraft.checkpoints.checkpoint import Checkpoint, Description, DraftKind, head_kind
from foredraft.checkpoints.mtp_layout import declared_mtp_heads, find_mtp
from foredraft.checkpoints.weights import Tensor, list_tensors, tensor_names
from foredraft.decoding.drafter import Drafter
from foredraft.decoding.planning.costs import PassCosts
from foredraft.decoding.protocols import HotTarget, Target
from foredraft.drafters.assistant import AssistantDrafter
from foredraft.drafters.block import BlockDrafter, MarkovBlockDrafter, RestOfBlock
from foredraft.drafters.chained_heads import ChainedHeads
from foredraft.drafters.draft_model import ModelDrafter
from foredraft.drafters.head import HeadDrafter
from foredraft.drafters.health import Health
from foredraft.drafters.shortlist import Shortlist
from foredraft.drafters.translated.drafter import TranslatedDrafter
from foredraft.models.family import Ends
from foredraft.models.heads.assistant import open_assistant, read_assistant_config, require_gemma4
from foredraft.models.heads.dflash import open_dflash
from foredraft.models.heads.dflash_config import read_dflash_config
from foredraft.models.heads.eagle3 import list_eagle3_tensors, open_eagle3
from foredraft.models.heads.eagle3_config import read_eagle3_config
from foredraft.models.heads.mtp import block_settings, has_own_layer, open_mtp, read_mtp_config
from foredraft.models.registry import unimplemented

# How the names end of the tensors that a head only looks tokens up in, and of those that it never reads.
_TABLES = ("embed_tokens.weight", "markov_w1.weight", "_codebook", "_codebook.weight")
_UNREAD = ("verifier_lm_head.weight", "shared_head.head.weight")


class DraftLoader(ABC):
    """Loads one draft model or head. Its steps are `check`, `size`, `open` and `load`, in that order."""

    captures: Sequence[int] = ()  # the target's hidden states that the drafter reads

    def __init__(self, name: str, draft: Description, model: Description, health: Health) -> None:
        self.name, self.description, self._model, self._health = name, draft, model, health

    @property
    def runs_natively(self) -> bool:
        """Whether our own families have its layers. If not, it needs the torch back end."""
        return True

    @property
    def stands_alone(self) -> bool:
        """Whether it may run on PyTorch while the target does not."""
        return False

    @abstractmethod
    def check(self, target: Loadable) -> None:
        """Checks its config against the target, before any weights are fetched."""

    @abstractmethod
    def size(self, backend: Backend) -> tuple[int, int]:
        """The bytes of its weights on a back end, and those for each token in its own KV cache."""

    @abstractmethod
    def open(self, backend: Backend, ends: Ends) -> None:
        """Fetches and checks its files, before the slow load of the target begins."""

    @abstractmethod
    def load(self, backend: Backend, target: Target[Any], main: Checkpoint, tokens: int) -> list[Drafter]:
        """Loads its weights, with a KV cache of so many tokens, and makes its drafters."""


class DraftModelLoader(DraftLoader):
    """Loads a whole language model as the drafter."""

    @property
    def runs_natively(self) -> bool:
        return not unimplemented(self.description.config, self.name)

    @cached_property
    def stands_alone(self) -> bool:
        """Whether its tokenizer differs from the target's, so that the two exchange only text."""
        return self._model.tokenizer.first_difference(self.description.tokenizer) is not None

    def check(self, target: Loadable) -> None:
        self._described: dict[Backend, Loadable] = {}

    def size(self, backend: Backend) -> tuple[int, int]:
        if backend not in self._described:
            self._described[backend] = backend.describe(self.description, drafts=True)
        return self._described[backend].weight_bytes, self._described[backend].bytes_per_token(())

    def open(self, backend: Backend, ends: Ends) -> None:
        self._checkpoint, self._opened = Checkpoint(self.description), self._described[backend]
        self._opened.ends()

    def load(self, backend: Backend, target: Target[Any], main: Checkpoint, tokens: int) -> list[Drafter]:
        model = self._opened.load(tokens, ())
        shortlist = _shortlist([model])
        costs = PassCosts.measure(model)
        if self.stands_alone:
            return [TranslatedDrafter(model, costs, self._checkpoint.tokenizer, main.tokenizer, shortlist)]
        return [ModelDrafter(model, costs, shortlist)]


class _Head(DraftLoader):
    _read_config: Callable[..., Any]
    _heads: Sequence[Any]

    def check(self, target: Loadable) -> None:
        self._config = type(self)._read_config(self.description.config, self.name, target)
        self._target, self.captures = target, self._config.captures

    def size(self, backend: Backend) -> tuple[int, int]:
        decoder, target = self._config.decoder, self._target
        widths = [x.kv_heads * x.head_dim for x in decoder.attention] if decoder else [target.hidden_size]
        weight_bytes = 0
        for tensors in self._tensors:
            matrices = [x for x in tensors if len(x.shape) > 1 and not x.name.endswith(_TABLES + _UNREAD)]
            tables = [x for x in tensors if x.name.endswith(_TABLES)]
            borrows_output = not any(x.name == "lm_head.weight" for x in tensors)
            weight_bytes += backend.head_bytes(HeadTensors(matrices, tables, borrows_output), target)
        return weight_bytes, 4 * sum(widths) * len(self._tensors)  # a key and a value, of two bytes each

    @cached_property
    def _tensors(self) -> list[list[Tensor]]:
        """The tensors of each of its heads. Only MTP has more than one."""
        return [list_tensors(self.description.source)]

    def load(self, backend: Backend, target: Target[Any], main: Checkpoint, tokens: int) -> list[Drafter]:
        heads = [backend.load_head(head, tokens) for head in self._heads]
        if isinstance(target, HotTarget):
            target.hot_vocabulary = hot_vocabulary(heads[0].vocabulary, main.end_tokens, target.vocab_size)
        model = ChainedHeads(heads) if len(heads) > 1 else heads[0]
        return self._drafters(target, model, _shortlist(heads))

    def _drafters(self, target: Target[Any], model: Any, shortlist: Shortlist) -> list[Drafter]:
        return [HeadDrafter(target, model, PassCosts.measure(model), self._health, shortlist)]


class _Eagle3(_Head):
    _read_config = read_eagle3_config

    @cached_property
    def _tensors(self) -> list[list[Tensor]]:
        return [list_eagle3_tensors(self.description)]

    def open(self, backend: Backend, ends: Ends) -> None:
        self._heads = [open_eagle3(self.description, self._target, ends)]


class _Mtp(_Head):
    _read_config = read_mtp_config

    @property
    def runs_natively(self) -> bool:
        return has_own_layer(block_settings(self.description.config, self.name))

    @cached_property
    def _tensors(self) -> list[list[Tensor]]:
        tensors = list_tensors(self.description.source)
        return [[x for x in tensors if head.owns(x.name)] for head in find_mtp([x.name for x in tensors])]

    def open(self, backend: Backend, ends: Ends) -> None:
        self._heads = open_mtp(self.description, self._config, ends)


class _DFlash(_Head):
    _read_config = read_dflash_config

    def open(self, backend: Backend, ends: Ends) -> None:
        family = self._model.family
        scale = family.embedding_scale(self._target.hidden_size) if family else 1.0
        self._heads = [open_dflash(self.description, self._config, ends, scale)]

    def _drafters(self, target: Target[Any], model: Any, shortlist: Shortlist) -> list[Drafter]:
        kind = MarkovBlockDrafter if self._config.markov_rank else BlockDrafter
        first = kind(target, model, self._config, PassCosts.measure(model), self._health, shortlist)
        return [first, RestOfBlock(first)]


class _Assistant(DraftLoader):
    def check(self, target: Loadable) -> None:
        require_gemma4(self.name, self._model.config)
        self._config = read_assistant_config(self.description.config, self.name, target)
        self._target, self.captures = target, self._config.captures

    def size(self, backend: Backend) -> tuple[int, int]:
        """The assistant's bytes. It has no KV cache of its own, since it reads the target's."""
        matrices = [x for x in list_tensors(self.description.source) if len(x.shape) > 1]
        return backend.head_bytes(HeadTensors(matrices, [], borrows_output=False), self._target), 0

    def open(self, backend: Backend, ends: Ends) -> None:
        self._head = open_assistant(self.description, self._config, ends)

    def load(self, backend: Backend, target: Target[Any], main: Checkpoint, tokens: int) -> list[Drafter]:
        model = backend.load_assistant(self._head, target)
        return [AssistantDrafter(target, model, self._health, _shortlist([model]))]


def _shortlist(models: Sequence[Any]) -> Shortlist:
    """One shortlist for a drafter's models, to be made before their passes are timed.

    A model that transformers runs keeps its output layer to itself, and so scores every token.
    """
    return Shortlist([model.output for model in models if hasattr(model, "output")])


_LOADERS: dict[DraftKind, type[DraftLoader]] = {
    "model": DraftModelLoader,
    "eagle3": _Eagle3,
    "mtp": _Mtp,
    "dflash": _DFlash,
    "assistant": _Assistant,
}


def draft_loader(
    name: str, draft: Description, model: Description, give_up: Callable[[], None] | None = None
) -> DraftLoader:
    """The loader for a draft of any kind. `draft` is `model` itself for that model's own MTP layers."""
    kind = head_kind(draft.config) or ("mtp" if draft is model or _holds_only_mtp(draft) else "model")
    return _LOADERS[kind](name, draft, model, Health(give_up))


def has_own_mtp(model: Description) -> bool:
    """Whether a model has MTP layers. Fine-tuning often drops them, and leaves their count in the config."""
    return bool(declared_mtp_heads(model.config) and find_mtp(tensor_names(model.source)))


def _holds_only_mtp(draft: Description) -> bool:
    """Whether a checkpoint is only MTP layers, though it comes with a copy of their model's config."""
    names = tensor_names(draft.source) if declared_mtp_heads(draft.config) else []
    heads = find_mtp(names)
    return bool(heads) and all(any(head.owns(name) for head in heads) for name in names if "layers." in name)
