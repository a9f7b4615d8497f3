"""The same app as a Ray Serve deployment. Ray routes the requests, and restarts replicas that die."""

import os
import signal
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from fastapi import FastAPI

from foredraft.backends.hardware import default_threads
from foredraft.engine import Engine
from foredraft.errors import InputError
from foredraft.server.app import create_app
from foredraft.server.http.listener import prepare_process
from foredraft.server.replicas.gpu_shares import gpu_share, only_visible
from foredraft.server.settings import MAX_FINISHING_SECONDS, ServerSettings


class _Replica:
    def __init__(self, arguments: Mapping[str, Any], settings: ServerSettings) -> None:
        self._engine, self._settings = Engine.load(**arguments), settings
        prepare_process()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._engine, self._settings)


def serve_replicas(
    arguments: Mapping[str, Any],
    settings: ServerSettings,
    listening: tuple[str, int],
    count: int,
    cluster: str | None,
    ready: Callable[[], None],
) -> None:
    """`arguments` are `Engine.load`'s. Returns after SIGTERM or Ctrl-C."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if cluster is None:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, keeps Ray's ports on loopback
    if visible := only_visible(arguments["device"], os.environ.get("CUDA_VISIBLE_DEVICES"), cluster):
        os.environ["CUDA_VISIBLE_DEVICES"], arguments = visible, {**arguments, "device": "cuda"}
    import ray  # it reads those as it is imported
    from ray import serve

    threads = arguments["threads"] or max(default_threads() // (1 if cluster else count), 1)
    folders = {
        name: os.path.abspath(arguments[name])
        for name in ("model", "draft")
        if os.path.isdir(arguments[name] or "")
    }
    arguments = {**arguments, "corpus": [os.path.abspath(path) for path in arguments.get("corpus") or ()]}
    try:
        own: dict[str, Any] = {} if cluster else {"num_cpus": count * threads, "include_dashboard": False}
        ray.init(cluster or "local", **own)
    except ConnectionError as error:
        raise InputError(f"cannot reach the Ray cluster: {error}") from None
    gpus = gpu_share(arguments, count, ray.available_resources().get("GPU", 0), cluster)
    deployment = serve.deployment(
        name="foredraft",
        num_replicas=count,
        max_ongoing_requests=2 * settings.max_queue,  # past its own queue, so that the app answers 429
        graceful_shutdown_timeout_s=MAX_FINISHING_SECONDS,
        ray_actor_options={"num_cpus": threads, "num_gpus": gpus},
        logging_config={"enable_access_log": False},
    )(serve.ingress()(_Replica))
    named = replace(settings, name=settings.name or arguments["model"], replicated=count > 1)
    stopping = threading.Event()
    try:
        serve.start(http_options={"host": listening[0], "port": listening[1]})
        serve.run(deployment.bind({**arguments, **folders, "threads": threads}, named), name="foredraft")
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: stopping.set())
        ready()
        stopping.wait()
    except RuntimeError as error:
        raise InputError(f"the replicas did not start: {str(error).strip().splitlines()[-1]}") from None
    finally:
        serve.delete("foredraft")
        ray.shutdown()
