import ipaddress
import warnings
from typing import Annotated

import typer

from foredraft.cli.flags import DecodingFlags, ModelFlags, SpeculationFlags
from foredraft.cli.terminal import notes
from foredraft.decoding.options import Sampling
from foredraft.errors import InputError, require_extra
from foredraft.server.settings import Settings


def serve(
    model: ModelFlags,
    decoding: DecodingFlags,
    speculation: SpeculationFlags,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="FOREDRAFT_API_KEY", help="Clients must send it.")
    ] = None,
    served_model_name: Annotated[str | None, typer.Option(help="Default: as --model.")] = None,
    max_queue: Annotated[
        int, typer.Option(min=1, help="Choices running or waiting, past which the answer is 429.")
    ] = Settings.max_queue,
    replicas: Annotated[int | None, typer.Option(min=1, help="Serve this many copies through Ray.")] = None,
    ray_address: Annotated[
        str | None, typer.Option(help="Of a Ray cluster, or auto. Default: start one here.")
    ] = None,
) -> None:
    """Serve an OpenAI-compatible API and a chat page. Sampling flags set the defaults."""
    require_extra("serve", "serving", "fastapi", "uvicorn", "llguidance", "prometheus_client")
    from foredraft.server import listener

    if api_key is not None and (not api_key or api_key != api_key.strip() or not api_key.isprintable()):
        raise InputError("the API key must be printable, not empty, and without white space at its ends")
    given = decoding.given()
    Sampling(**given)  # a bad flag fails before the model loads
    settings = Settings(served_model_name, api_key, max_queue, given, vars(speculation.speculation()))
    bound = listener.bind(host, port)
    (address, port), url = bound.getsockname()[:2], listener.url_of(bound)
    if api_key is None and not ipaddress.ip_address(address).is_loopback:
        warnings.warn("whoever can reach this machine can use the server; set --api-key", stacklevel=1)

    def ready() -> None:
        notes.print(f"Serving on {url}")

    if replicas or ray_address:
        require_extra("ray", "--replicas", "ray")
        from foredraft.server.replicas import serve_replicas

        bound.close()
        serve_replicas(model.arguments(), settings, (address, port), replicas or 1, ray_address, ready)
    else:
        listener.serve(model.load(), settings, bound, ready)
