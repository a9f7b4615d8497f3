"""The `foredraft` command."""

import io
import sys
import warnings

import typer

from foredraft.cli.bench import bench
from foredraft.cli.chat import chat
from foredraft.cli.export import export
from foredraft.cli.flags import with_groups
from foredraft.cli.generate import generate
from foredraft.cli.terminal import inert
from foredraft.cli.train import train
from foredraft.errors import InputError

app = typer.Typer(
    help="Speculative decoding: the same text, sooner.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (generate, chat, bench, train, export):
    app.command()(with_groups(command))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal that lacks a character
    warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
    try:
        app()
    except InputError as error:
        _complain("error", error)
        sys.exit(2)


def _complain(kind: str, message: object) -> None:
    print(f"{kind}: {inert(' '.join(str(message).splitlines()))}", file=sys.stderr)
