import ipaddress
import os
import re
import warnings
from typing import Annotated

import typer

from foredraft.cli.flags import DecodingFlags, ModelFlags, SpeculationFlags
from foredraft.cli.terminal import notes
from foredraft.decoding.options import Sampling
from foredraft.errors import InputError, require_extra
from foredraft.server.settings import ServerSettings


def serve(
    model: ModelFlags,
    decoding: DecodingFlags,
    speculation: SpeculationFlags,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            help="Clients must send it. Each of several has its own cache. Default: FOREDRAFT_API_KEY."
        ),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="Let pages from this origin call, or from any with *."),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A name by which pages may reach a server with no key."),
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Refuse unknown fields, instead of ignoring them.")
    ] = False,
    served_model_name: Annotated[str | None, typer.Option(help="Default: as --model.")] = None,
    max_queue: Annotated[
        int, typer.Option(min=1, help="Choices running or waiting, past which the answer is 429.")
    ] = ServerSettings.max_queue,
    replicas: Annotated[int | None, typer.Option(min=1, help="Serve this many copies through Ray.")] = None,
    ray_address: Annotated[
        str | None, typer.Option(help="Of a Ray cluster, or auto. Default: start one here.")
    ] = None,
) -> None:
    """Serve OpenAI's, Anthropic's and Ollama's APIs, and a chat page. Sampling flags set the defaults."""
    require_extra("serve", "serving", "fastapi", "uvicorn", "llguidance", "prometheus_client")
    from foredraft.server.http import listener

    keys = api_key or os.environ.get("FOREDRAFT_API_KEY", "").splitlines()
    if not all(key and key == key.strip() and key.isprintable() for key in keys):
        raise InputError("the API key must be printable, not empty, and without white space at its ends")
    given = decoding.given()
    Sampling(**given)  # a bad flag fails before the model loads
    settings = ServerSettings(
        served_model_name,
        keys,
        max_queue,
        given,
        vars(speculation.speculation()),
        allowed_origins=[_origin(url) for url in allow_origin or ()],
        allowed_hosts=[host, *map(_host, allow_host or ())],
        strict=strict,
    )
    bound = listener.bind(host, port)
    (address, port), url = bound.getsockname()[:2], listener.url_of(bound)
    if not keys and not ipaddress.ip_address(address).is_loopback:
        warnings.warn("whoever can reach this machine can use the server; set --api-key", stacklevel=1)

    def ready() -> None:
        notes.print(f"Serving on {url}")

    if replicas or ray_address:
        require_extra("ray", "--replicas", "ray")
        from foredraft.server.replicas.deployment import serve_replicas

        bound.close()
        serve_replicas(model.arguments(), settings, (address, port), replicas or 1, ray_address, ready)
    else:
        listener.serve(model.load(), settings, bound, ready)


def _origin(url: str) -> str:
    """As a browser writes it: in lower case, with no path and no default port."""
    if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\s]+", origin := url.lower().removesuffix("/")):
        raise InputError(f"--allow-origin takes * or an origin such as https://chat.example.com, not {url!r}")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def _host(name: str) -> str:
    if not re.fullmatch(r"[\w.-]+", name):
        raise InputError(
            f"--allow-host takes a name such as chat.example.com, with no scheme or port, not {name!r}"
        )
    return name
