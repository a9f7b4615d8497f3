"""Settings of models with a vision tower."""

from support.architectures import DELTA, GEMMA4

TOWERS = {
    "qwen3_5": (
        DELTA, {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 72}
    ),
    "gemma4": (
        GEMMA4,
        {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "position_embedding_size": 8}
        | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8},
    ),
    "gemma3": (
        {"num_hidden_layers": 2, "head_dim": 8},
        {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2},
    ),
}  # fmt: skip
