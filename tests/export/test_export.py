import copy
import json

import gguf
import MNN
import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import load_file
from support.ggufs import tokenizer_keys, write_gguf
from support.heads import random_tensors, reference_head_logits, save_head

from foredraft import Engine, InputError, Sampling, Speculation
from foredraft.export import onnx_head
from foredraft.export.export import export_head
from foredraft.export.mnn_head import convert, open_graph, open_mnn, operators

TOKENS, DRAFTS = [5, 80, 33, 7, 120, 64], [9, 200, 41]


@pytest.fixture(scope="module")
def exported(deep, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    export_head(save_head(folder / "head", random_tensors()), deep[0], "mnn", folder / "out")
    return folder / "out"


def ports(values):
    return {
        value.name: (
            onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).name,
            [axis.dim_param or axis.dim_value for axis in value.type.tensor_type.shape.dim],
        )
        for value in values
    }


def test_the_graphs_have_the_documented_interface(exported):
    for name in ("eagle", "eagle_fc"):
        onnx.checker.check_model(exported / f"onnx/{name}.onnx", full_check=True)
    fc, layer = (onnx.load(exported / f"onnx/{name}.onnx").graph for name in ("eagle_fc", "eagle"))
    assert ports(fc.input) == {"fc_hidden": ("float32", [1, "seq_len", 216])}
    assert ports(fc.output) == {"hidden_states": ("float32", [1, "seq_len", 72])}
    assert ports(layer.input) == {
        "input_embed": ("float32", ["seq_len", 72]),
        "hidden_states": ("float32", [1, "seq_len", 72]),
        "attention_mask": ("float32", [1, 1, "seq_len", "total_len"]),
        "position_ids": ("int32", [1, "seq_len"]),
        "past_key_values": ("float32", [2, 1, "history_len", 2, 16]),
        "logits_index": ("int32", [1]),
    }
    assert ports(layer.output) == {
        "logits": ("float32", [1, "rows", 200]),
        "out_hidden_states": ("float32", [1, "rows", 72]),
        "presents": ("float32", [2, 1, "total_len", 2, 16]),
    }
    assert "Attention" in operators(exported / "eagle.mnn")
    d2t = MNN.expr.load_as_dict(str(exported / "eagle_d2t.mnn"))["d2t"]
    assert d2t.read().tolist() == random_tensors()["d2t"].tolist() and d2t.dtype == MNN.expr.int


@pytest.mark.parametrize("runtime", ["onnx", "unfused mnn", "fused mnn"])
def test_runtimes_reproduce_the_reference_over_a_prefill_and_cached_steps(deep, exported, tmp_path, runtime):
    tensors, target = random_tensors(), deep[1].requires_grad_(False)
    if runtime == "onnx":
        fc, layer = (onnx_head.open_onnx(exported / f"onnx/{name}.onnx") for name in ("eagle_fc", "eagle"))
    else:
        fc, layer = open_mnn(exported)
    if runtime == "unfused mnn":  # the fused operator's cache cannot be reached from Python, and this one can
        source, path = exported / "onnx/eagle.onnx", tmp_path / "eagle.mnn"
        convert(path, "-f", "ONNX", "--modelFile", source, "--MNNModel", path)
        graph = onnx.load(source).graph
        layer = open_graph(path, list(ports(graph.input)), list(ports(graph.output)))
    layers = target(torch.tensor([TOKENS[:-1]]), output_hidden_states=True).hidden_states
    states = fc({"fc_hidden": torch.cat([layers[index] for index in (2, 4, 5)], -1).numpy()})["hidden_states"]
    embeddings = target.model.embed_tokens.weight[TOKENS[1:] + DRAFTS].numpy()
    past = np.zeros((2, 1, 0, 2, 16), np.float32)
    for step in range(len(DRAFTS) + 1):
        start, end = past.shape[2], states.shape[1]
        outputs = layer(
            {
                "input_embed": embeddings[start:end] if runtime == "onnx" else embeddings[start:end, None],
                "hidden_states": states[:, start:],
                "attention_mask": np.triu(np.full((1, 1, end - start, end), np.finfo("f").min), start + 1),
                "position_ids": np.arange(start, end, dtype=np.int32)[None],
                "past_key_values": past,
                "logits_index": np.array([-1], np.int32),
            }
        )
        expected = reference_head_logits(target, tensors, TOKENS, DRAFTS[:step]).log_softmax(0)[
            tensors["t2d"]
        ]
        np.testing.assert_allclose(outputs["logits"][0, 0], expected, atol=2e-3)
        states, past = (
            np.concatenate([states, outputs["out_hidden_states"]], 1),
            outputs.get("presents", past),
        )


@pytest.mark.parametrize("flag", ["norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"])
def test_norm_flags_are_exported_or_refused(deep, tmp_path, flag):
    head = save_head(tmp_path / "head", random_tensors(**{flag: True}), **{flag: True})
    assert export_head(head, deep[0], "onnx", tmp_path / "onnx")[1] < 2e-3
    assert export_head(head, deep[0], "speculators", tmp_path / "speculators")[1] == 0
    if flag in ("fc_norm", "norm_output"):
        assert export_head(head, deep[0], "specforge", tmp_path / "specforge")[1] == 0
        assert json.loads((tmp_path / "specforge/config.json").read_text("utf-8"))[flag]
    else:
        with pytest.raises(InputError, match=f"cannot describe a head with {flag}"):
            export_head(head, deep[0], "specforge", tmp_path / "specforge")
        assert {path.name for path in tmp_path.iterdir()} == {"head", "onnx", "speculators"}


def test_layouts_round_trip(deep, tmp_path):
    tensors = random_tensors()
    head = save_head(tmp_path / "head", tensors, "modelopt", [1, 3, 6])
    export_head(head, deep[0], "specforge", tmp_path / "there")
    export_head(tmp_path / "there", deep[0], "speculators", tmp_path / "back")
    there, back = (
        json.loads((tmp_path / name / "config.json").read_text("utf-8")) for name in ("there", "back")
    )
    assert "norm_output" not in there and not back["norm_output"]
    assert there["eagle_config"]["eagle_aux_hidden_state_layer_ids"] == [0, 2, 5]
    assert back["eagle_aux_hidden_state_layer_ids"] == [1, 3, 6]
    assert "midlayer.hidden_norm.weight" in load_file(tmp_path / "there/model.safetensors")
    tensors["embed_tokens.weight"] = deep[1].model.embed_tokens.weight.bfloat16()
    torch.testing.assert_close(load_file(tmp_path / "back/model.safetensors"), tensors, atol=0, rtol=0)


def drafted(model, head):
    engine = Engine.load(model, head, threads=1)
    few = {int(token): 100 for token in random_tensors()["t2d"].nonzero()[5:9, 0]}  # so that some are right
    reply = engine.generate(
        TOKENS,
        Sampling(0, max_tokens=24, logit_bias=few),
        Speculation("fixed", depth=2, width=4, ngram=False, draft_top_k=0),
    )
    assert reply.stats.accepted
    return reply.token_ids, reply.from_draft, reply.stats.logit_gap_sum


@pytest.mark.parametrize("dialect", ["speculators", "specforge"])
def test_a_gguf_head_has_llama_cpps_keys_and_tensors_and_drafts_as_before(deep, tmp_path, dialect):
    flags = {"norm_before_residual": True, "norm_before_fc": True}
    tensors = random_tensors(**flags)
    head = save_head(
        tmp_path / "head", tensors, dialect, [1, 3, 6], foredraft={"trained_length": 16}, **flags
    )
    (path,), error = export_head(head, deep[0], "gguf", tmp_path / "out")
    assert error == 0 and path.suffix == ".gguf"

    reader = gguf.GGUFReader(path)
    keys = {name: field.contents() for name, field in reader.fields.items()}
    expected = {
        "target_layers": [1, 3, 6], "target_hidden_size": 72, "block_count": 1, "embedding_length": 72,
        "feed_forward_length": 88, "attention.head_count": 4, "attention.head_count_kv": 2,
        "attention.key_length": 16, "rope.freq_base": 500.0, **flags,
    }  # fmt: skip
    assert keys["general.architecture"] == "eagle3"
    assert {key: keys[f"eagle3.{key}"] for key in expected} == expected
    for key, value in tokenizer_keys(deep[0]).items():
        assert key == "tokenizer.chat_template" or keys.get(key) == value
    stored = {tensor.name: tensor for tensor in reader.tensors}
    assert {name: tensor.shape.tolist() for name, tensor in stored.items()} == {  # ggml's order
        "d2t": [200], "fc.weight": [216, 72], "enc.output_norm.weight": [216], "output_norm.weight": [72],
        "output.weight": [72, 200], "blk.0.attn_norm.weight": [72], "blk.0.attn_norm_2.weight": [72],
        "blk.0.attn_q.weight": [144, 64], "blk.0.attn_k.weight": [144, 32], "blk.0.attn_v.weight": [144, 32],
        "blk.0.attn_output.weight": [64, 72], "blk.0.ffn_norm.weight": [72],
        "blk.0.ffn_gate.weight": [72, 88], "blk.0.ffn_up.weight": [72, 88], "blk.0.ffn_down.weight": [88, 72],
    }  # fmt: skip
    assert stored["d2t"].data.dtype == np.int64
    assert stored["d2t"].data.tolist() == tensors["t2d"].nonzero()[:, 0].tolist()
    k = gguf.dequantize(stored["blk.0.attn_k.weight"].data, gguf.GGMLQuantizationType.BF16)
    np.testing.assert_array_equal(
        k[16:20], tensors["layers.0.self_attn.k_proj.weight"][[16, 24, 17, 25]].float()
    )
    assert drafted(deep[0], path) == drafted(deep[0], head)


def test_a_gguf_head_keeps_scaled_rope_and_its_own_embeddings_for_a_gguf_model(deep, tmp_path):
    model = write_gguf(tmp_path / "model.gguf", copy.deepcopy(deep[1]), deep[0])
    scaling = {
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    }  # fmt: skip
    head = save_head(tmp_path / "head", random_tensors(40, 259), decoder={"rope_scaling": scaling})
    (path,), error = export_head(head, model, "gguf", tmp_path / "out")
    reader = gguf.GGUFReader(path)
    names = {tensor.name for tensor in reader.tensors}
    assert error < 1e-4 and {"rope_freqs.weight", "token_embd.weight"} <= names and "d2t" not in names
    assert (
        reader.fields["tokenizer.ggml.tokens"].contents() == tokenizer_keys(deep[0])["tokenizer.ggml.tokens"]
    )
    with pytest.raises(InputError, match="RoPE scaling as GGUF stores it"):
        export_head(path, model, "specforge", tmp_path / "back")


@pytest.mark.parametrize("flag", ["fc_norm", "norm_output"])
def test_gguf_refuses_what_llama_cpp_would_misread(deep, tmp_path, flag):
    head = save_head(tmp_path / "head", random_tensors(**{flag: True}), **{flag: True})
    with pytest.raises(InputError, match=f"cannot describe a head with {flag}"):
        export_head(head, deep[0], "gguf", tmp_path / "out")


def test_mnn_refuses_a_head_with_embeddings_of_its_own(deep, tmp_path):
    head = save_head(tmp_path / "head", random_tensors() | {"embed_tokens.weight": torch.ones(259, 72)})
    with pytest.raises(InputError, match="embeddings of its own"):
        export_head(head, deep[0], "mnn", tmp_path / "out")


def test_a_wrong_export_fails_its_own_check(deep, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_head._Attention, "_rotated", lambda self, *values: values)
    with pytest.raises(InputError, match="does not reproduce the head"):
        export_head(save_head(tmp_path / "head", random_tensors()), deep[0], "onnx", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["head"]


def test_nothing_is_overwritten_unasked(deep, tmp_path):
    head, out = save_head(tmp_path / "head", random_tensors()), tmp_path / "out"
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        export_head(head, deep[0], "specforge", out)
    export_head(head, deep[0], "specforge", out, overwrite=True)
    assert (out / "notes.txt").read_text("utf-8") == "mine"
    with pytest.raises(InputError, match="holds a model"):
        export_head(head, deep[0], "specforge", deep[0], overwrite=True)
    with pytest.raises(InputError, match="not an EAGLE-3 head"):
        export_head(deep[0], deep[0], "onnx", tmp_path / "other")
