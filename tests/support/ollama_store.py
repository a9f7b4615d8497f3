"""A store of Ollama's, laid out as `ollama create` does it."""

import hashlib
import json


def put_in_ollama(store, name, **layers):
    """`name` is a manifest's path, or a bare name. A layer is bytes, or text, or what goes into JSON."""
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    listed = []
    for kind, data in layers.items():
        if not isinstance(data, bytes):
            data = (data if isinstance(data, str) else json.dumps(data)).encode()
        digest = hashlib.sha256(data).hexdigest()
        if not (blob := store / "blobs" / f"sha256-{digest}").exists():  # it may be in use
            blob.write_bytes(data)
        media_type = f"application/vnd.ollama.image.{kind}"
        listed.append({"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)})
    path = store / "manifests" / (name if "/" in name else f"registry.ollama.ai/library/{name}/latest")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"schemaVersion": 2, "layers": listed}), encoding="utf-8")
