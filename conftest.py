"""Divides the cores among pytest's workers. The fixtures and options are in tests/conftest.py."""

import os

import pytest


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    # With more threads than cores, OpenMP spends most of its time spinning for one that has none.
    share = max(len(os.sched_getaffinity(0)) // len(specs), 1)
    os.environ.setdefault("OMP_NUM_THREADS", str(share))
