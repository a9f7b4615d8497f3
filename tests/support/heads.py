"""Random EAGLE-3 heads in each published dialect, and a plain reference for the forward pass."""

import json

import torch
from safetensors.torch import save_file
from torch.nn import functional

VOCAB, TARGET_WIDTH, TARGET_LAYERS = 259, 72, 8
DIALECTS = ("safeailab", "specforge", "speculators", "modelopt")
DECODER = {
    "model_type": "llama", "vocab_size": VOCAB, "hidden_size": TARGET_WIDTH, "intermediate_size": 88,
    "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16,
    "max_position_embeddings": 512, "rms_norm_eps": 1e-5, "rope_theta": 500.0,
}  # fmt: skip


def random_tensors(width=TARGET_WIDTH, draft_vocab=200, **flags):
    torch.manual_seed(0)
    shapes = {
        "fc": (width, 3 * TARGET_WIDTH), "lm_head": (draft_vocab, width), "norm": (width,),
        "layers.0.self_attn.q_proj": (64, 2 * width), "layers.0.self_attn.k_proj": (32, 2 * width),
        "layers.0.self_attn.v_proj": (32, 2 * width), "layers.0.self_attn.o_proj": (width, 64),
        "layers.0.mlp.gate_proj": (88, width), "layers.0.mlp.up_proj": (88, width),
        "layers.0.mlp.down_proj": (width, 88), "layers.0.input_layernorm": (width,),
        "layers.0.hidden_norm": (width,), "layers.0.post_attention_layernorm": (width,),
    }  # fmt: skip
    if width != TARGET_WIDTH:
        shapes["embed_tokens"] = (VOCAB, width)
    if flags.get("norm_before_fc"):
        shapes["input_norm"] = (3 * TARGET_WIDTH,)
    if flags.get("fc_norm"):
        shapes |= {f"fc_norm.{index}": (TARGET_WIDTH,) for index in range(3)}
    tensors = {
        f"{name}.weight": (
            torch.randn(shape) * 1.3 / shape[1] ** 0.5 if shape[1:] else 1 + 0.3 * torch.randn(shape)
        ).bfloat16()
        for name, shape in shapes.items()
    }
    if draft_vocab < VOCAB:
        ids = torch.randperm(VOCAB)[:draft_vocab].sort().values
        tensors |= {"d2t": ids - torch.arange(draft_vocab), "t2d": torch.isin(torch.arange(VOCAB), ids)}
    return tensors


def save_head(folder, tensors, dialect="speculators", inputs_of=None, decoder=None, **flags):
    """`inputs_of` are the target's layers whose inputs it reads."""
    decoder = DECODER | {"hidden_size": len(tensors["norm.weight"])} | (decoder or {})
    common = {"draft_vocab_size": len(tensors["lm_head.weight"]), "target_hidden_size": TARGET_WIDTH, **flags}
    key = "eagle_aux_hidden_state_layer_ids"
    nested = {"eagle_config": {key: inputs_of and [layer - 1 for layer in inputs_of]}}
    config = {
        "safeailab": decoder | {"architectures": ["LlamaForCausalLM"]},
        "specforge": decoder | nested | {"architectures": ["LlamaForCausalLMEagle3"]},
        "speculators": {
            "speculators_model_type": "eagle3",
            "transformer_layer_config": decoder,
            key: inputs_of,
        },
        "modelopt": decoder | nested | {"architectures": ["LlamaForCausalLMEagle3"]},
    }[dialect]
    prefix = "midlayer." if dialect in ("safeailab", "specforge") else "layers.0."
    named = {name.replace("layers.0.", prefix): tensor.contiguous() for name, tensor in tensors.items()}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | common))
    if dialect == "safeailab":
        torch.save(named, folder / "pytorch_model.bin")
    else:
        save_file(named, folder / "model.safetensors")
    return folder


@torch.no_grad()
def reference_head_logits(
    target, tensors, tokens, drafts=(), inputs_of=(2, 4, 5), window=512, norm_output=False
):
    """For what follows `tokens` and then `drafts`, by the target's ids. It has no cache."""
    w = {name.removeprefix("layers.0.").removesuffix(".weight"): t.float() for name, t in tensors.items()}

    def norm(x, name):
        return functional.rms_norm(x, x.shape[-1:], w[name], DECODER["rms_norm_eps"])

    def turned(x):
        angles = torch.arange(x.shape[1])[:, None] * DECODER["rope_theta"] ** (-torch.arange(8) / 8)
        z = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones(()), angles)
        return torch.cat([z.real, z.imag], -1)

    layers = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    states = torch.cat([layers[index][0] for index in inputs_of], -1) @ w["fc"].T
    embeddings = w.get("embed_tokens", target.model.embed_tokens.weight)[[*tokens[1:], *drafts]]
    for _ in range(len(drafts) + 1):
        rows = len(states)
        both = torch.cat([norm(embeddings[:rows], "input_layernorm"), norm(states, "hidden_norm")], -1)
        q, k, v = ((both @ w[f"self_attn.{p}_proj"].T).view(rows, -1, 16).transpose(0, 1) for p in "qkv")
        mask = torch.ones(rows, rows, dtype=torch.bool).tril().triu(1 - window)
        attended = functional.scaled_dot_product_attention(turned(q), turned(k), v, mask, enable_gqa=True)
        x = states[-1] + attended[:, -1].flatten() @ w["self_attn.o_proj"].T
        normed = norm(x, "post_attention_layernorm")
        x = (
            x
            + (functional.silu(w["mlp.gate_proj"] @ normed) * (w["mlp.up_proj"] @ normed))
            @ w["mlp.down_proj"].T
        )
        states = torch.cat([states, (norm(x, "norm") if norm_output else x)[None]])
    ids = torch.arange(len(w["lm_head"])) + tensors.get("d2t", 0)
    return torch.full((VOCAB,), -torch.inf).index_put((ids,), w["lm_head"] @ norm(x, "norm"))
