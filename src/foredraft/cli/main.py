"""The `foredraft` command."""

import io
import sys
import warnings
from typing import Annotated

import typer

from foredraft import __version__
from foredraft.cli.bench import bench
from foredraft.cli.chat import chat
from foredraft.cli.export import export
from foredraft.cli.flags import with_groups
from foredraft.cli.generate import generate
from foredraft.cli.serve import serve
from foredraft.cli.terminal import inert
from foredraft.cli.train import train
from foredraft.errors import InputError

app = typer.Typer(
    help="Speculative decoding: the same text, sooner.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (generate, chat, bench, serve, train, export):
    app.command()(with_groups(command))


def _show_version(asked: bool) -> None:
    if asked:
        print(f"foredraft {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show it and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal that lacks a character
    warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
    try:
        app()
    except (InputError, OSError) as error:  # the second for such things as a full disk
        _complain("error", error)
        sys.exit(2)


def _complain(kind: str, message: object) -> None:
    print(f"{kind}: {inert(' '.join(str(message).splitlines()))}", file=sys.stderr)
