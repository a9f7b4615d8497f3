"""Finds models in Ollama's local store. Nothing is pulled, and Ollama need not be running."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from foredraft.errors import InputError
from foredraft.files import read_object

PREFIX = "ollama:"  # for a name that a folder or the hub has too
_OWN_REGISTRY = re.compile(r"^(registry\.ollama\.ai/)?(library/)?")  # which `ollama list` leaves out
# The user's own, on every system, and that of the service which Ollama's installer sets up on Linux.
_USUAL_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")


class Modelfile(NamedTuple):
    """What `ollama create` stored of a model."""

    files: list[Path]  # the GGUF files
    parameters: dict[str, Any]
    name: str  # as `ollama list` shows it
    template: str  # in Go's language, so it only tells which Jinja template to use
    system: str
    messages: list[dict[str, str]]
    license: str
    renderer: str = ""  # the name of code in Ollama that newer models use in place of a template


class Manifest(NamedTuple):
    layers: dict[str, list[Path]]  # by kind: "model", "system", "params" and so on, and "config"
    size: int  # of all the layers, as the manifest states it
    digest: str


def stores() -> list[Path]:
    """Every place where Ollama may keep its models."""
    own = os.environ.get("OLLAMA_MODELS")
    return [Path(os.path.expanduser(place)) for place in ([own] if own else _USUAL_STORES)]


def unreadable_stores() -> list[str]:
    """A message for each store that is there and cannot be read."""
    problems = []
    for store in stores():
        try:
            os.listdir(store / "manifests")
        except PermissionError:
            problems.append(f"Ollama's store at {store} cannot be read; join the group that owns it")
        except OSError:
            continue
    return problems


def full_name(name: str) -> str:
    """As `ollama list` would show it: `clerk` is `clerk:latest`."""
    name = _OWN_REGISTRY.sub("", name.removeprefix(PREFIX))
    return name if ":" in name.rpartition("/")[2] else f"{name}:latest"


def manifests() -> dict[str, Path]:
    """By the names that `ollama list` shows."""
    return {
        full_name("/".join(path.parts[-4:-1]) + f":{path.name}"): path
        for store in reversed(stores())  # so that the first store wins
        for path in sorted(store.glob("manifests/*/*/*/*") if os.path.isdir(store / "manifests") else ())
        if os.path.isfile(path) and not path.name.startswith(".")
    }


def stored_name(name: str) -> str | None:
    """The store's own spelling of this name, if it has such a model. Letter case does not count."""
    return next((own for own in manifests() if own.lower() == full_name(name).lower()), None)


def read_manifest(path: Path) -> Manifest:
    manifest, blobs, size = read_object(path), dict[str, list[Path]](), 0
    layers = manifest.get("layers") or []
    config = [own | {"mediaType": "config"}] if isinstance(own := manifest.get("config"), dict) else []
    for layer in [*layers, *config] if isinstance(layers, list) else [None]:
        fields = layer if isinstance(layer, dict) else {}
        if not (digest := re.fullmatch(r"sha256[:-](\w{64})", str(fields.get("digest")))):
            raise InputError(f"{path} is damaged; pull or create that model again")
        kind = str(fields.get("mediaType")).removeprefix("application/vnd.ollama.image.")
        blobs.setdefault(kind, []).append(path.parents[4] / "blobs" / f"sha256-{digest[1]}")
        size += fields["size"] if type(fields.get("size")) is int else 0
    return Manifest(blobs, size, hashlib.sha256(path.read_bytes()).hexdigest())


def find(name: str) -> Modelfile:
    known, again = manifests(), f"run `ollama pull {full_name(name)}`"
    if (stored := stored_name(name)) not in known:
        there = f"which has {', '.join(known)}" if known else "which is empty or absent"
        places, remedy = " or ".join(map(str, stores())), f"{again}, or set OLLAMA_MODELS to its store"
        remedy = "; ".join(unreadable_stores()) or remedy
        raise InputError(f"{full_name(name)} is not in Ollama's store at {places}, {there}; {remedy}")
    assert stored
    layers = read_manifest(known[stored]).layers
    if "adapter" in layers:
        raise InputError(f"{stored} has a LoRA adapter; merge it with llama-export-lora, and give that file")
    if "model" not in layers:
        raise InputError(f"{stored} has no GGUF file on this machine; give a model that runs locally")
    for kind in ("model", "params", "template", "system", "messages", "license"):
        if missing := [blob for blob in layers.get(kind, ()) if not blob.is_file()]:
            raise InputError(f"{stored} lacks its file {missing[0]}; {again}")

    def text(kind: str) -> str:
        """With its line ends as they are, since the model sees them so in Ollama."""
        return "\n".join(blob.read_bytes().decode(errors="replace") for blob in layers.get(kind, ()))

    try:
        turns = json.loads(text("messages") or "[]") or []
        messages = [{"role": str(turn["role"]), "content": str(turn["content"])} for turn in turns]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError(f"the messages of {stored} are damaged; {again}") from None
    parameters = read_object(layers["params"][0]) if "params" in layers else {}
    config = next((read_object(blob) for blob in layers.get("config", ()) if blob.is_file()), {})
    texts = text("template"), text("system")
    renderer = str(config.get("renderer") or "")
    return Modelfile(layers["model"], parameters, stored, *texts, messages, text("license"), renderer)
