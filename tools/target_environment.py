"""Finds the environment that an installer is installing into, and lets the build import from it.

No installer tells a build backend its target. But the installer is our parent process, and its
command line, folder and variables are all that it chose the target by.
"""

import argparse
import functools
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple

_DESCRIBE_ENVIRONMENT = """
import importlib.util, json, sys, sysconfig
torch = importlib.util.find_spec("torch")
print(json.dumps({
    "abi": sysconfig.get_config_var("EXT_SUFFIX"),
    "has_torch": bool(torch and torch.origin),
    "path": sys.path,
    "scripts": sysconfig.get_path("scripts"),
}))
"""


class Installer(NamedTuple):
    program: Path
    arguments: list[str]
    folder: Path
    variables: dict[str, str]  # as the user set them, before the installer changed them for us


@functools.cache
def reveal() -> None:
    """Puts the target's packages and scripts after those that were installed for the build."""
    if importlib.util.find_spec("torch"):
        return
    target = _describe(_target_python() or sys.executable)
    if target and target["has_torch"] and target["abi"] == sysconfig.get_config_var("EXT_SUFFIX"):
        sys.path += [entry for entry in target["path"] if entry and entry not in sys.path]
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), target["scripts"]])


def _installer() -> Installer:
    process = Path("/proc", str(os.getppid()))

    def strings(name: str) -> list[str]:
        return os.fsdecode((process / name).read_bytes()).split("\0")[:-1]

    variables = dict(entry.partition("=")[::2] for entry in strings("environ"))
    program, folder = (process / "exe").readlink(), (process / "cwd").readlink()
    return Installer(program, strings("cmdline"), folder, variables)


def _target_python() -> str | None:
    try:
        installer = _installer()
    except OSError:  # a sandbox may hide other processes
        return None
    if installer.program.name == "uv":
        return _ask_uv(installer)
    python, *arguments = installer.arguments
    if any(re.fullmatch(r"(-m)?pip[\d.]*|__pip-runner__\.py", Path(a).name) for a in arguments[:4]):
        # pip installs for the Python that runs it. `program` is no use: it has left the venv.
        command = str(installer.folder / python) if os.sep in python else python
        return shutil.which(command, path=installer.variables.get("PATH"))
    return None


def _ask_uv(installer: Installer) -> str | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-p", "--python", nargs="?", default=installer.variables.get("UV_PYTHON"))
    parser.add_argument("--system", action="store_true")
    options, others = parser.parse_known_args(installer.arguments[1:])
    command = [str(installer.program), "python", "find", f"--directory={installer.folder}"]
    if "pip" in others:  # `uv pip` heeds neither the project nor its .python-version
        command += ["--no-project", "--no-config"]
    if options.system:
        command.append("--system")
    if options.python:
        command.append(options.python)
    done = subprocess.run(command, env=installer.variables, capture_output=True, text=True)
    return done.stdout.strip() if done.returncode == 0 else None


def _describe(python: str) -> dict[str, Any] | None:
    # These two variables are how pip hides the target's packages.
    hidden = ("PYTHONPATH", "PYTHONNOUSERSITE")
    done = subprocess.run(
        [python, "-c", _DESCRIBE_ENVIRONMENT],
        env={name: value for name, value in os.environ.items() if name not in hidden},
        cwd=os.sep,
        capture_output=True,
        text=True,
        check=False,
    )
    return json.loads(done.stdout.splitlines()[-1]) if done.returncode == 0 else None
