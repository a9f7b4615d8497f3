"""New MTP heads: their shape, initial weights and files."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.mtp_layout import speculators_names
from foredraft.checkpoints.weights import Weights
from foredraft.export.layouts import Files, mtp_files
from foredraft.models.family import EmbeddingAndHead, ModelConfig, Modules
from foredraft.models.heads.head import HeadModel
from foredraft.models.heads.mtp import Mtp
from foredraft.models.llama import MTP_LAYER, read_llama_config
from foredraft.models.ops import Ops
from foredraft.training.shards import TRAINED_LENGTH
from foredraft.training.start import (
    OUTPUT,
    STREAM_SIZE,
    VOCABULARY,
    Sample,
    Start,
    as_saved,
    layer_settings,
    least_squares,
    random_layer,
    rms,
)
from foredraft.training.student import Student


class MtpDesign:
    def __init__(self, target: ModelConfig, heads: int) -> None:
        self._settings = layer_settings(target) | {"model_type": "llama"}
        self.decoder = read_llama_config(self._settings, "the new head")
        self.captures: tuple[int, ...] = (target.layers + 1,)
        self._names = [speculators_names(index) for index in range(heads)]
        self.title = "An MTP draft head" if heads == 1 else f"{heads} chained MTP draft heads"
        self.tag, self.reads = "mtp", "the model's last state"

    def start(self, sample: Sample, tables: EmbeddingAndHead, vocabulary: torch.Tensor) -> Start:
        """Initializes each head as the best linear prediction of the target's next state."""
        # A head's output is the next step's input, so only its norms can rescale the dimensions.
        states = functional.rms_norm(sample.captured, sample.captured.shape[1:])
        embedding_scale, state_scale, final_scale = (
            (x.square().mean(0) + 0.05).rsqrt() for x in (sample.embedded, states, sample.final)
        )
        inputs = torch.cat([sample.embedded * embedding_scale, states * state_scale], 1)
        fit = least_squares(inputs, sample.final * final_scale)
        size = rms(inputs @ fit.T)
        norm = torch.from_numpy(tables.norm.float32()) / final_scale * size
        output = torch.from_numpy(tables.output.rows(vocabulary.numpy()).float32())
        start = {OUTPUT: output, VOCABULARY: vocabulary}
        for names in self._names:
            start |= random_layer(self.decoder, names.block)
            for name in ("self_attn.o_proj", "mlp.down_proj"):
                start[f"{names.block}.{name}.weight"] *= 0.1
            own = {
                names.embedding_norm: embedding_scale,
                names.state_norm: state_scale,
                names.projection: fit * STREAM_SIZE / size,
                names.final_norm: norm,
            }
            start |= {f"{name}.weight": tensor.contiguous().clone() for name, tensor in own.items()}
        return start

    def build(self, ops: Ops[torch.Tensor], weights: Weights) -> Sequence[HeadModel[torch.Tensor]]:
        blocks = {names: Modules(self.decoder, ops, weights, names.block, 0) for names in self._names}
        return [Mtp.of(MTP_LAYER, block, names, weights.tensors[OUTPUT]) for names, block in blocks.items()]

    def files(self, student: Student, temperature: float, target: Checkpoint) -> Files:
        norms = [f"{names.final_norm}.weight" for names in self._names]
        tensors = {name: tensor for name, tensor in student.tensors().items() if name != OUTPUT}
        tensors |= {name: tensors[name] * temperature for name in norms}
        vocabulary = student.vocabulary.cpu().numpy()
        return mtp_files(self._settings, len(norms), TRAINED_LENGTH, as_saved(tensors), vocabulary, target)
