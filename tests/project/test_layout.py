"""The C++ folders are layers: each includes only from those below it."""

import re
from pathlib import Path

import pytest

CSRC = Path(__file__).parents[2] / "csrc"
KIT = {"core", "ptx", "runtime", "kit"}
MAY_INCLUDE = {
    "core": set(),
    "ptx": set(),
    "runtime": {"core", "ptx"},
    "kit": KIT,
    "gemm": KIT,
    "attention": KIT,
    "conv": {*KIT, "gemm"},
    "ladder": KIT,
    "linalg": KIT,
    "plan": {"core", "gemm", "attention", "conv", "linalg"},
    "torch": {"core", "runtime", "plan", "gemm", "attention", "conv", "ladder"},
}
SOURCES = sorted(path for path in CSRC.rglob("*") if path.is_file())


def folder_of(path):
    return path.relative_to(CSRC).parts[0]


@pytest.mark.parametrize("folder", sorted({folder_of(path) for path in SOURCES}))
def test_includes_point_one_way(folder):
    allowed = {folder, *MAY_INCLUDE[folder]}
    for path in (path for path in SOURCES if folder_of(path) == folder):
        text = path.read_text()
        assert set(re.findall(r'#include "([^/"]*)', text)) <= allowed, path
        uses_torch = re.search(r"#include <(torch|ATen|c10|pybind11)/", text)
        assert folder == "torch" or not uses_torch, path


def test_only_the_table_names_kernels_to_the_planner():
    for path in CSRC.glob("plan/**/*.*"):
        if path.stem not in ("kernel_table", "execute"):
            assert not re.search(r'#include "(gemm|ladder)/|find_kernel\("', path.read_text()), path
