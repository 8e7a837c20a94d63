"""Finds the compiled module `_C`, and loads it only if it was built against this torch."""

import importlib.machinery
import importlib.util
import json
import mmap
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

_RECORD_MARK = b"torch_sgemm build record "  # setup.py links it in, followed by JSON


def _rebuild_command() -> str:
    python = shlex.quote(sys.executable)
    # An environment that uv made has none. Looking for it through importlib.util would make
    # setuptools take us for pip, and then fail to import before Python 3.12.
    has_pip = importlib.machinery.PathFinder.find_spec("pip")
    install = f"{python} -m pip install" if has_pip else f"uv pip install --python {python}"
    return f"{install} --no-cache-dir --no-deps --force-reinstall ."


REBUILD_COMMAND = _rebuild_command()


def _libraries() -> Iterator[Path]:
    # A checkout has no _C, and from its root it shadows the installed package, which has.
    folders = [Path(__file__).parent, *(Path(entry, "torch_sgemm") for entry in sys.path)]
    for folder in folders:
        for suffix in importlib.machinery.EXTENSION_SUFFIXES:
            if os.path.isfile(library := folder / f"_C{suffix}"):
                yield library


def _read_record(library: Path) -> dict[str, Any]:
    """How the library was built; empty if it is damaged or not ours."""
    try:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            mark = data.find(_RECORD_MARK)
            if mark < 0:
                return {}
            return dict(json.loads(data[mark + len(_RECORD_MARK) : data.find(b"\0", mark)]))
    except ValueError:
        return {}


def _find() -> tuple[Path, dict[str, Any]]:
    problem = None
    for library in _libraries():
        record = _read_record(library)
        if record.get("torch") == str(torch.__version__):
            return library, record
        problem = problem or (
            f"{library} was built against torch {record['torch']}, and this is {torch.__version__}"
            if record
            else f"{library} is damaged"
        )
    problem = problem or "its extension is not built for this Python"
    raise ImportError(
        f"torch_sgemm cannot load: {problem}. In its source folder, run:\n    {REBUILD_COMMAND}"
    )


def _load(library: Path) -> Any:
    spec = importlib.util.spec_from_file_location("torch_sgemm._C", library)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[spec.name] = module
    return module


# BUILD holds "torch", "nvcc" (None without kernels) and "architectures".
_library, BUILD = _find()
_C = _load(_library)
