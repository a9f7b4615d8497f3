"""The script that users run on their GPUs."""

import runpy

import pytest
from support import ROOT
from support.cuda import use_gpu


@pytest.mark.slow
def test_it_makes_weights_checks_tunes_and_times(tmp_path, monkeypatch, capsys):
    script = runpy.run_path(ROOT / "benchmarks/gpu.py")
    use_gpu(monkeypatch)
    shape = script["QWEN3_4B"] | {"vocab_size": 300, "hidden_size": 256, "intermediate_size": 256}
    shape |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    assert script["run_all"](tmp_path, shape, script["Sizes"](prompt=8, reply=3, repeats=1, read_bytes=4096))
    said = capsys.readouterr().out
    assert said.count("the same ids") >= 12 and "Q4_K, as shipped" in said and "share of bandwidth" in said
