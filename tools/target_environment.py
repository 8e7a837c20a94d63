"""Finds the environment that an installer is installing into, and lets the build import from it.

No installer tells a build backend its target. But the installer is our parent process, and its
command line, folder and variables are all that it chose the target by.
"""

import argparse
import functools
import importlib.util
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_DESCRIBE_ENVIRONMENT = """
import importlib.metadata, importlib.util, json, sys, sysconfig
torch = importlib.util.find_spec("torch")
print(json.dumps({
    "abi": sysconfig.get_config_var("EXT_SUFFIX"),
    "has_torch": bool(torch and torch.origin),
    "torch": [x.version for x in importlib.metadata.distributions(name="torch")][:1],
    "path": sys.path,
    "scripts": sysconfig.get_path("scripts"),
}))
"""
_NAMES_A_FILE = re.compile(r"\s*(?:-[rc]|--(?:requirement|constraint)s?[=\s])\s*([^#]*[^#\s])")
_LIMITS_TORCH = re.compile(r"\s*torch\s*([=<>~!][^;#\\]*?)\s*(?:[;#\\]|--|$)", re.IGNORECASE)
_NEEDS_MATCH_RUNTIME = """\
torch_sgemm must be built against the torch that your project locks. Add this to its pyproject.toml:

[tool.uv.extra-build-dependencies]
torch_sgemm = [{ requirement = "torch", match-runtime = true }]"""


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
    if (
        not target
        or not target["has_torch"]
        or target["abi"] != sysconfig.get_config_var("EXT_SUFFIX")
    ):
        return
    if not any(map(_will_be_replaced, target["torch"])):
        sys.path += [entry for entry in target["path"] if entry and entry not in sys.path]
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), target["scripts"]])


def requested_torch() -> str | None:
    """The version of torch that the installer was asked for, as a requirement."""
    installer = _installer()
    if installer is None:
        return None
    if _syncs_a_project(installer):
        locked = _locked_torches(installer)
        # A build's own requirements cannot name another index, where a local version comes from.
        if len(locked) > 1 or "+" in "".join(locked):
            sys.exit(_NEEDS_MATCH_RUNTIME)
        return f"torch=={locked[0]}" if locked else None
    options = [" ".join(x) for x in itertools.pairwise(installer.arguments) if x[0][:1] == "-"]
    lines = _with_their_files(installer.arguments + options, installer.folder, set())
    limits = [found[1].strip() for found in map(_LIMITS_TORCH.match, lines) if found]
    return f"torch{','.join(limits)}" if limits else None


def _with_their_files(lines: list[str], folder: Path, seen: set[Path]) -> Iterator[str]:
    """A file of requirements or constraints may name further ones."""
    yield from lines
    for found in filter(None, map(_NAMES_A_FILE.match, lines)):
        if os.path.isfile(path := folder / found[1]) and path.resolve() not in seen:
            seen.add(path.resolve())
            own = path.read_text(errors="replace").splitlines()
            yield from _with_their_files(own, path.parent, seen)


def _will_be_replaced(version: str) -> bool:
    installer = _installer()
    if installer and version in _locked_torches(installer):
        return False
    pin = re.search(r"==\s*([^,\s*]+)(?:,|$)", requested_torch() or "")

    def numbers(text: str) -> str:
        return re.sub(r"(\.0)+$", "", text.partition("+")[0])

    return pin is not None and numbers(pin[1]) != numbers(version)


def _syncs_a_project(installer: Installer) -> bool:
    return installer.program.name == "uv" and "pip" not in installer.arguments


def _locked_torches(installer: Installer) -> list[str]:
    if not _syncs_a_project(installer):
        return []
    locks = (folder / "uv.lock" for folder in (installer.folder, *installer.folder.parents))
    text = next((lock.read_text() for lock in locks if lock.is_file()), "")
    return re.findall(r'^name = "torch"\nversion = "(.+)"', text, re.MULTILINE)


def _installer() -> Installer | None:
    process = Path("/proc", str(os.getppid()))

    def strings(name: str) -> list[str]:
        return os.fsdecode((process / name).read_bytes()).split("\0")[:-1]

    try:
        variables = dict(entry.partition("=")[::2] for entry in strings("environ"))
        program, folder = (process / "exe").readlink(), (process / "cwd").readlink()
        return Installer(program, strings("cmdline"), folder, variables)
    except OSError:  # a sandbox may hide other processes
        return None


def _target_python() -> str | None:
    installer = _installer()
    if installer is None:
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
