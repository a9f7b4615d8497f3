"""A multi-token prediction head: one more decoder layer, between a projection and the target's output."""

from collections.abc import Callable
from typing import Generic

from foredraft.checkpoints.mtp_layout import MtpNames
from foredraft.checkpoints.weights import Tensor, Weights
from foredraft.models.family import ModelConfig, MtpLayer, plus_one
from foredraft.models.ops import Attention, Ops, Value

Block = Callable[[Value, Attention[Value]], Value]  # a decoder layer and the final norm


class Mtp(Generic[Value]):
    def __init__(
        self,
        ops: Ops[Value],
        weights: Weights,
        names: MtpNames,
        block: Block[Value],
        output: Tensor,
        epsilon: float,
        centred_norms: bool = False,
    ) -> None:
        """`centred_norms` scale by one plus their weight."""
        hidden = output.shape[1]
        scales = [weights.take(f"{name}.weight", hidden) for name in (names.embedding_norm, names.state_norm)]
        if centred_norms:
            scales = [plus_one(scale) for scale in scales]
        self._embedding_norm, self._state_norm = (ops.rms_norm(scale, epsilon) for scale in scales)
        projection = weights.take(f"{names.projection}.weight", hidden, 2 * hidden)
        self._project = ops.linear([projection], sensitive=True)
        self._ops, self._block, self._output = ops, block, ops.linear([output])

    @classmethod
    def of(
        cls,
        kind: MtpLayer,
        decoder: ModelConfig,
        ops: Ops[Value],
        weights: Weights,
        names: MtpNames,
        output: Tensor,
    ) -> "Mtp[Value]":
        """With a family's own layer, as `decoder` describes it."""
        layer, centred = kind.build(decoder, ops, weights, names.block), kind.centred_norms
        scale = weights.take(f"{names.final_norm}.weight", decoder.hidden_size)
        norm = ops.rms_norm(plus_one(scale) if centred else scale, decoder.epsilon)

        def block(x: Value, attention: Attention[Value]) -> Value:
            return norm(layer(x, attention))

        return cls(ops, weights, names, block, output, decoder.epsilon, centred)

    def fuse(self, captured: Value) -> Value:
        return captured

    def hidden(self, embeddings: Value, states: Value, attention: Attention[Value]) -> Value:
        both = self._ops.concat([self._embedding_norm(embeddings), self._state_norm(states)])
        return self._block(self._project(both), attention)

    def logits(self, hidden: Value) -> Value:
        return self._output(hidden)

    def next_state(self, hidden: Value) -> Value:
        return hidden
