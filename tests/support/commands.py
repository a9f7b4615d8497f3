"""Runs the command line as a user does."""

import io
import subprocess
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace
from unittest import mock

import pytest

from foredraft.cli.main import main


def run(*arguments, stdin="", status=0):
    command = [sys.executable, "-m", "foredraft", *map(str, arguments)]
    done = subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8", timeout=120)
    assert done.returncode == status, done.stderr
    return done


def run_here(*arguments, status=0):
    """As `run`, but in this process, which is far quicker. It has no standard input."""
    out, err = io.TextIOWrapper(io.BytesIO(), newline=""), io.StringIO()
    argv = mock.patch.object(sys, "argv", ["foredraft", *map(str, arguments)])
    with argv, redirect_stdout(out), redirect_stderr(err), warnings.catch_warnings():
        warnings.simplefilter("always")
        with pytest.raises(SystemExit) as leaving:
            main()
    assert leaving.value.code == status, err.getvalue()
    out.flush()
    return SimpleNamespace(stdout=out.buffer.getvalue().decode(), stderr=err.getvalue())
