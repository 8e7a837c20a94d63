"""The `run` command. This process becomes `python SCRIPT`, so the script has Python's own
arguments, tracebacks, signals and exit status. startup/sitecustomize.py does the rest."""

import argparse
import json
import os
import sys
import tempfile
import uuid
from pathlib import Path
from typing import NoReturn

from .. import startup
from ..program import UserError


def run(options: argparse.Namespace) -> NoReturn:
    words = options.words[options.words[:1] == ["--"] :]
    if not words:
        raise UserError("run needs a script, or -m and a module")
    if not (options.is_module or words[0] == "-" or os.path.exists(words[0])):
        raise UserError(f"there is no file {words[0]!r} to run")
    settings = {name: getattr(options, name) for name in ("kernel", "profile", "verify")} | {
        "json": options.json and _writable(options.json),
        "command": ["-m"] * options.is_module + words,
        "folder": os.path.join(tempfile.gettempdir(), f"torch-sgemm-{uuid.uuid4().hex}"),
    }
    folders = filter(None, [*startup.__path__, os.environ.get("PYTHONPATH")])
    changes = {"PYTHONPATH": os.pathsep.join(folders), "TORCH_SGEMM_RUN": json.dumps(settings)}
    command = [sys.executable, *_interpreter_options(), *settings["command"]]
    os.execve(sys.executable, command, os.environ | changes)


def _writable(path: Path) -> str:
    """Each rank of torchrun has a file. A fault should show now, and not after the script."""
    if (rank := os.environ.get("RANK", "0")) != "0":
        path = path.with_stem(f"{path.stem}.rank{rank}")
    is_new = not os.path.lexists(path)
    path.open("a").close()
    if is_new:
        path.unlink()
    return str(path.absolute())


def _interpreter_options() -> list[str]:
    """Those of `python -u -m torch_sgemm run`, as torchrun starts it, hold for the script too."""
    before = sys.orig_argv[1 : -len(sys.argv)]
    if before[-1:] != ["-m"]:
        return []
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise UserError("run cannot reach a script under python's -E, -I or -S")
    return before[:-1]
