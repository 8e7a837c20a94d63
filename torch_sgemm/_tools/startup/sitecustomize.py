"""Python imports this first in the script of `torch-sgemm run`, and in every Python that it starts.

A session begins once the process has imported torch, so the script can set torch's environment
variables as usual, and a process without torch pays nothing. Workers leave their reports in a
folder, and the script's own process prints them all at its exit.
"""

from __future__ import annotations  # the script may start an older Python

import atexit
import contextlib
import importlib
import importlib.util
import json
import os
import sys
from typing import Any

FORMAT_VERSION = 1

_HERE = os.path.dirname(__file__)
_ROOT = os.path.normpath(f"{_HERE}/../../..")
_settings = json.loads(os.environ.get("TORCH_SGEMM_RUN", "{}"))
_session: Any = None


def _import_ours(name: str) -> Any:
    """The launcher may have found the package in a folder that the script does not search."""
    sys.path.append(_ROOT)
    try:
        return importlib.import_module(f"torch_sgemm.{name}")
    finally:
        del sys.path[-1 - sys.path[::-1].index(_ROOT)]


class _AfterTorch:
    """An import hook. Where torch is first imported by torch_sgemm, it waits for that too."""

    def __init__(self) -> None:
        self._is_finding = False

    def find_spec(self, name: str, *_: Any) -> Any:
        if name not in ("torch", "torch_sgemm") or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec and hasattr(spec.loader, "exec_module"):
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._load_and_begin(load, module)
        return spec

    def _load_and_begin(self, load: Any, module: Any) -> None:
        global _session
        if self not in sys.meta_path:
            return load(module)
        sys.meta_path.remove(self)
        load(module)
        try:
            _session = _import_ours("_tools.observe.session").Session(_settings)
        except ImportError as error:  # as in another environment's Python
            print(f"torch-sgemm: {sys.executable} runs without enable(): {error}", file=sys.stderr)


def _reports_of_workers() -> list[dict[str, Any]]:
    reports, folder = [], _settings["folder"]
    with contextlib.suppress(OSError):  # there are none, or one is still writing
        for name in sorted(x for x in os.listdir(folder) if x.endswith(".json")):
            with open(f"{folder}/{name}") as file:
                reports.append(json.load(file))
            os.remove(file.name)
        os.rmdir(folder)
    return reports


def _finish() -> None:
    own = _session and _session.finish()
    if os.getpid() != _settings["pid"]:
        return
    reports = _reports_of_workers()
    if own and (own["calls"] or own["profile"] or not reports):
        reports.insert(0, own)
    text = "".join(report.pop("text") for report in reports)
    text = text or "\ntorch-sgemm: the script did not import torch.\n"
    has_failed = any(x["breaches"] for report in reports for x in report["verify"] or ())
    if _settings["json"]:
        document = {name: _settings[name] for name in ("command", "kernel")}
        document = {"format_version": FORMAT_VERSION, **document, "processes": reports}
        try:
            with open(_settings["json"], "w") as file:
                print(json.dumps(document, indent=1), file=file)
        except OSError as error:
            text, has_failed = f"{text}torch-sgemm: {error}\n", True
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # the script may have closed or replaced it
            stream.flush()
    with contextlib.suppress(OSError):
        os.write(2, text.encode(errors="replace"))  # at once, or ranks would mix their lines
    if has_failed:
        try:
            _import_ours("_extension")._C.fail_at_exit()
        except Exception:  # it was too late to import torch, so the script's own status is lost
            os._exit(1)


def _begin() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != _HERE]
    if _settings:
        _settings.setdefault("pid", os.getpid())  # of the script's own process
        os.environ["TORCH_SGEMM_RUN"] = json.dumps(_settings)
        if _settings["verify"]:  # _finish() may import torch, too late for these exit handlers
            importlib.import_module("concurrent.futures.thread")
            importlib.import_module("weakref").finalize(sys, int)
        sys.meta_path.insert(0, _AfterTorch())
        atexit.register(_finish)  # first, so it runs last
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)  # one that this one hides
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _begin()
