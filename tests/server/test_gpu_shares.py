"""The GPUs that replicas ask Ray for. Ray itself is not started."""

import pytest

from foredraft import InputError
from foredraft.server.replicas.gpu_shares import gpu_share, only_visible

DEFAULTS = {"device": None, "backend": "auto", "weights": None, "draft_weights": None}


@pytest.mark.parametrize(
    ("arguments", "replicas", "gpus", "cluster", "share"),
    [
        ({}, 2, 0, None, 0),
        ({}, 2, 4, None, 1),
        ({}, 3, 2, "auto", 0.5),
        ({}, 2, 0.5, "auto", 0),
        ({"backend": "torch", "weights": "float32"}, 1, 1, None, 1),
        ({"device": "cuda:1"}, 6, 1, None, 0.1666),
        ({"device": "cuda"}, 2, 0, "auto", 1),
        ({"device": "cpu"}, 2, 4, None, 0),
        ({"backend": "native"}, 2, 4, None, 0),
        ({"draft_weights": "q4"}, 2, 4, None, 0),
    ],
)
def test_replicas_take_the_gpus_that_a_lone_server_would_use(arguments, replicas, gpus, cluster, share):
    assert gpu_share(DEFAULTS | arguments, replicas, gpus, cluster) == share


def test_a_numbered_gpu_becomes_the_only_one_that_ray_sees():
    assert only_visible("cuda:1", None, None) == "1"
    assert only_visible("cuda:1", "4, 6", None) == "6"
    assert only_visible("cuda", "4,6", None) is only_visible("cuda:0", None, "auto") is None


def test_a_gpu_that_cannot_be_had_is_refused_and_not_awaited():
    with pytest.raises(InputError, match="no such GPU"):
        gpu_share(DEFAULTS | {"device": "cuda"}, 1, 0, None)
    for asked, cause in {
        ("cuda:2", "4,6", None): "lists 2 GPUs",
        ("cuda:0", "", None): "lists 0 GPUs",
        ("cuda:1", None, "auto"): "assigns the GPUs itself",
        ("cuda:x", None, None): "must be cpu",
    }.items():
        with pytest.raises(InputError, match=cause):
            only_visible(*asked)
