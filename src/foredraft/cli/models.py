import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foredraft.cli.terminal import inert, notes
from foredraft.errors import InputError

if TYPE_CHECKING:
    from foredraft.checkpoints.checkpoint import Description
    from foredraft.checkpoints.inventory import LocalModel

_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def models(as_json: Annotated[bool, typer.Option("--json", help="Print the list as JSON.")] = False) -> None:
    """List the models in Hugging Face's cache and Ollama's store."""
    from foredraft.checkpoints.inventory import local_models

    rows = [row for model in local_models() if (row := _describe(model))]
    if as_json:
        return print(json.dumps(rows))
    if not rows:
        return notes.print("There are no models here yet. `foredraft chat` downloads a small one.")
    lines = [["NAME", "SIZE", "FORMAT", "BACK END", "--draft auto"]]
    for row in rows:
        draft = "-" if row["kind"] != "model" else row["draft"] or "n-grams alone"
        form = row["format"] + ("" if row["kind"] in ("model", None) else f", {row['kind']} head")
        lines.append([inert(row["name"]), f"{row['bytes'] / 1e9:.2f} GB", form, row["backend"] or "-", draft])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:  # never wrapped or cut short, so that a name can be copied
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    for row in rows:
        if row["problem"]:
            notes.print(inert(row["problem"]), style="dim")


def _describe(model: "LocalModel") -> dict[str, Any] | None:
    """None for what is no language model or draft head, since other programs share the hub's cache."""
    from foredraft.backends.backend import BackendOptions
    from foredraft.backends.choice import Job, choose_backend
    from foredraft.checkpoints.checkpoint import Description, head_kind
    from foredraft.checkpoints.draft import suggest_draft
    from foredraft.models.registry import has_family

    row = {"name": model.name, "bytes": model.size, "format": "unusable"}
    row |= dict.fromkeys(("kind", "backend", "draft", "problem"))
    try:
        described = Description(model.place)
        config = described.config
        if kind := head_kind(config):
            return row | {"format": _format_of(described), "kind": kind}
        generates = any(name in str(config.get("architectures")) for name in _GENERATORS)
        if not has_family(config) and (not generates or config.get("is_encoder_decoder")):
            return None
        backend = choose_backend(Job(described, BackendOptions(device="cpu"))).name
        found = {"format": _format_of(described), "backend": backend, "draft": suggest_draft(described)}
        return row | found | {"kind": "model"}
    except InputError as error:
        return row | {"problem": str(error).replace(str(model.place), model.name, 1)}


def _format_of(described: "Description") -> str:
    from foredraft.checkpoints.weights import has_safetensors, list_tensors

    if not has_safetensors(described.source):
        return "PyTorch pickle"
    types = [tensor.dtype for tensor in list_tensors(described.source) if len(tensor.shape) > 1]
    name = (
        described.quantization.name
        if described.quantization
        else max(set(types), key=types.count, default="")
    )
    return f"{'GGUF' if described.source.gguf else 'safetensors'} {name}"
