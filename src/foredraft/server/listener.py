"""Serves the app from this process."""

import signal
import socket
from collections.abc import Callable

import uvicorn

from foredraft.engine import Engine
from foredraft.errors import InputError
from foredraft.server.app import create_app
from foredraft.server.settings import Settings


def bind(host: str, port: int) -> socket.socket:
    """Done before the models load, so that a port in use is reported at once."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"cannot listen on {host}:{port} ({error}); choose another --host or --port"
        ) from None
    return bound


def url_of(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve(engine: Engine, settings: Settings, bound: socket.socket, ready: Callable[[], None]) -> None:
    """Until SIGTERM or Ctrl-C, after which the requests under way are finished."""
    server = uvicorn.Server(uvicorn.Config(create_app(engine, settings), log_level="warning", ws="none"))
    # For a signal that comes before uvicorn listens for them, and for its repeat when uvicorn has finished.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    try:
        bound.listen()
    except OSError as error:
        raise InputError(f"cannot listen on {url_of(bound)} ({error}); choose another --port") from None
    ready()
    server.run([bound])
