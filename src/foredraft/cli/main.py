"""The `foredraft` command."""

import sys
import warnings

import typer

from foredraft import __version__
from foredraft.cli.bench import bench
from foredraft.cli.chat import chat
from foredraft.cli.export import export
from foredraft.cli.flags import with_groups
from foredraft.cli.generate import generate
from foredraft.cli.models import models
from foredraft.cli.score import score
from foredraft.cli.serve import serve
from foredraft.cli.terminal import inert, prepare_streams
from foredraft.cli.train import train
from foredraft.errors import InputError


def main() -> None:
    if sys.argv[1:] == ["--version"]:
        return print(f"foredraft {__version__}")
    prepare_streams()
    warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
    try:
        _app()(windows_expand_args=False)  # or a prompt's *, ~, $NAME and %NAME% would be expanded
    except (InputError, OSError) as error:  # the second for such things as a full disk
        _complain("error", error)
        sys.exit(2)


def _app() -> typer.Typer:
    """Building every command's flags, or drawing help with rich, would each double the time to start."""
    app = typer.Typer(
        help="Speculative decoding: the same text, sooner.",
        epilog="--version shows the version.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in (generate, chat, score, bench, serve, train, export, models):
        named = command.__name__ in sys.argv[1:3]
        app.command(command.__name__, help=command.__doc__)(with_groups(command) if named else lambda: None)
    return app


def _complain(kind: str, message: object) -> None:
    print(f"{kind}: {inert(' '.join(str(message).splitlines()))}", file=sys.stderr)
