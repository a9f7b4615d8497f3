"""Converts the ONNX graphs for MNN's runtime."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import MNN
import numpy as np
from numpy.typing import NDArray

from foredraft.errors import InputError
from foredraft.export.probe import Arrays, Graph

# The converter itself. MNN's `mnnconvert` command wraps it in code that reports usage over the network.
_CONVERTER = "import sys, _tools; _tools.mnnconvert(sys.argv)"


def write_mnn(onnx_folder: Path, vocabulary: NDArray[np.int64], folder: Path) -> None:
    for name in ("eagle", "eagle_fc"):
        source, path = onnx_folder / f"{name}.onnx", folder / f"{name}.mnn"
        options = ("--transformerFuse", "--allowCustomOp", "--saveExternalData")
        convert(path, "-f", "ONNX", "--modelFile", source, "--MNNModel", path, *options)
    if "Attention" not in operators(folder / "eagle.mnn"):
        raise InputError("this version of MNN did not fuse the head's attention; install MNN 3.6")
    offsets = (vocabulary - np.arange(len(vocabulary))).astype(np.int32)
    d2t = MNN.expr.const(offsets, [len(offsets)], MNN.expr.NHWC, MNN.expr.int)
    d2t.name = "d2t"
    MNN.expr.save([d2t], str(folder / "eagle_d2t.mnn"))
    if not np.array_equal(MNN.expr.load_as_dict(str(folder / "eagle_d2t.mnn"))["d2t"].read(), offsets):
        raise InputError("MNN did not read eagle_d2t.mnn back as it was written; install MNN 3.6")


def operators(path: Path) -> set[str]:
    with tempfile.TemporaryDirectory() as folder:
        listing = Path(folder, "graph.json")
        convert(listing, "-f", "MNN", "--modelFile", path, "--JsonFile", listing)
        return {operator["type"] for operator in json.loads(listing.read_text())["oplists"]}


def open_mnn(folder: Path) -> tuple[Graph, Graph]:
    """The fusing graph and the layer, bound as MNN's runtime binds them.

    Only that runtime's C++ can make the fused attention keep its history, so here each call starts afresh.
    """
    inputs = ["input_embed", "hidden_states", "attention_mask", "position_ids", "logits_index"]
    return (
        open_graph(folder / "eagle_fc.mnn", ["fc_hidden"], ["hidden_states"]),
        open_graph(folder / "eagle.mnn", inputs, ["logits", "out_hidden_states"]),
    )


def open_graph(path: Path, inputs: list[str], outputs: list[str]) -> Graph:
    module = MNN.nn.load_module_from_file(str(path), inputs, outputs)

    def run(arrays: Arrays) -> Arrays:
        values = [np.ascontiguousarray(arrays[name]) for name in inputs]
        kinds = [MNN.expr.int if value.dtype == np.int32 else MNN.expr.float for value in values]
        results = module.forward(
            [
                MNN.expr.const(x, list(x.shape), MNN.expr.NCHW, kind)
                for x, kind in zip(values, kinds, strict=True)
            ]
        )
        return {name: np.array(result.read()) for name, result in zip(outputs, results, strict=True)}

    return run


def convert(result: Path, *arguments: str | Path) -> None:
    done = subprocess.run(
        [sys.executable, "-P", "-c", _CONVERTER, *arguments], capture_output=True, text=True
    )
    if not result.exists():
        raise InputError(f"MNN's converter failed: {(done.stdout + done.stderr).strip()[-300:]}")
