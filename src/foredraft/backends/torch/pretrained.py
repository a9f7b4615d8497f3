"""Loads transformers' own model for a checkpoint: strictly, and without running any of its code."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import Any, NoReturn

import torch
import transformers
from transformers.models.auto import modeling_auto

from foredraft.backends.torch.decoded import decoded_state, stored_state
from foredraft.checkpoints.checkpoint import Description
from foredraft.checkpoints.weights import list_tensors
from foredraft.errors import InputError
from foredraft.models.family import ModelConfig

_USE_NATIVE = "use the native back end, or the model's safetensors"


class Pretrained:
    def __init__(self, description: Description) -> None:
        self.name, self.source = description.name, description.source
        if description.config.get("linear_value_heads_tiled"):
            raise InputError(
                f"{self.name} has its heads in GGUF's order, which only the native back end reads"
            )
        self._foreign_gguf = bool(self.source.gguf) and not description.family
        self.config = make_config(description.config, self.name)
        self.text = self.config.get_text_config(decoder=True)
        kind = type(self.config)
        self.sees_images = kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        known = self.sees_images or kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING
        if not known and self.source.gguf:
            raise InputError(f"{self.name} holds only the text model of a larger one; {_USE_NATIVE}")
        if not known or self.config.is_encoder_decoder:
            raise InputError(
                f"{self.name} is a {self.config.model_type} model; give a decoder-only language model"
            )
        loader: Any = transformers.AutoModelForCausalLM
        if self.sees_images:
            loader = transformers.AutoModelForImageTextToText
        with failing_as(f"transformers cannot build {self.name} from its config.json"), torch.device("meta"):
            self.empty = loader.from_config(self.config)
        with failing_as(f"{self.name}, a {self.config.model_type} model, is no plain stack of layers"):
            self.sizes = (
                int(self.text.vocab_size),
                int(self.text.hidden_size),
                int(self.text.num_hidden_layers),
            )
        self.parameters, self._converted = int(self.empty.num_parameters()), description.is_converted

    def load(self, dtype: torch.dtype, device: torch.device) -> Any:
        """Loads from the files that are held open. Given a folder, transformers would map them by path."""
        tensors = list_tensors(self.source)
        state = decoded_state(tensors, dtype) if self._converted else stored_state(tensors, dtype)
        return self.load_state(state, dtype).to(device)

    def load_state(self, state: Mapping[str, torch.Tensor], dtype: torch.dtype) -> Any:
        """Loads the model from these tensors, which are under the checkpoint's names."""
        options: dict[str, Any] = {"state_dict": state, "generation_config": transformers.GenerationConfig()}
        if self._foreign_gguf:  # its config comes from a header, and might overlook a part of the model
            options["refuses_unused"] = True
        elif self.source.gguf:  # whose converter may have cut a tensor into parts
            options["remedy"] = _USE_NATIVE
        return load_strictly(type(self.empty), self.name, self.empty.config, dtype, **options)


def decoder_of(model: Any) -> Any:
    """The module that holds a model's layers of text. A few models give their output layer that name."""
    decoder = model.get_decoder()
    return decoder if hasattr(decoder, "config") else model.base_model


class Sizes(ModelConfig):
    """What our runners and caches need to know of a model whose layers are transformers'."""

    def build_layer(self, modules: object) -> NoReturn:
        raise NotImplementedError


def make_config(values: Mapping[str, Any], name: str) -> Any:
    kind = values.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{name}: transformers {transformers.__version__} has no model_type {kind!r}, and a checkpoint's "
            "own code is never run; upgrade transformers, or choose another model"
        )
    with failing_as(f"{name}'s config.json is not a valid {kind} configuration"):
        config_class: Any = transformers.CONFIG_MAPPING[kind]
        # JSON has no infinity, which Mamba-2's limit on time steps is, so transformers writes a tag for it.
        return config_class.from_dict(config_class._decode_special_floats(_for_transformers(values)))


def load_strictly(
    loader: Any,
    name: str,
    config: Any,
    dtype: torch.dtype,
    remedy: str = "download or export it again",
    refuses_unused: bool = False,
    **options: Any,
) -> Any:
    """Loads a model, and refuses a misshapen tensor or a missing one. `remedy` is for the latter."""
    with failing_as(f"transformers cannot load {name}"):
        model, report = loader.from_pretrained(
            None,
            config=config,
            dtype=dtype,
            trust_remote_code=False,
            use_kernels=False,  # with which transformers may download code from the hub, and run it
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name} lacks the tensor {missing[0]}; {remedy}")
    if refuses_unused and (unused := sorted(report["unexpected_keys"])):
        raise InputError(f"{name} has the tensor {unused[0]}, which its config does not explain")
    for tensor, found, implied in sorted(report["mismatched_keys"]):
        raise InputError(
            f"{name}: {tensor} has shape {tuple(found)}, but config.json implies {tuple(implied)}"
        )
    return model.eval()


@contextmanager
def failing_as(problem: str) -> Iterator[None]:
    """Turns transformers' exceptions into one-line InputErrors, and keeps its own reports quiet meanwhile."""
    logging: Any = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each model fails in its own way
        raise InputError(f"{problem}: {' '.join(str(error).split())[:300]}") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _for_transformers(values: Mapping[str, Any]) -> dict[str, Any]:
    """Gives keys back the capitals that a few models use, and leaves out what would run code.

    An "implementation" may name a kernel on the hub, which transformers would download and run.
    """
    kind = values.get("model_type")
    classes = transformers.CONFIG_MAPPING
    known = fields(classes[kind]) if isinstance(kind, str) and kind in classes else ()
    spelling = {field.name.lower(): field.name for field in known}
    return {
        spelling.get(key, key): _for_transformers(value) if isinstance(value, Mapping) else value
        for key, value in values.items()
        if "_implementation" not in key and key not in ("auto_map", "transformers_weights")
    }
