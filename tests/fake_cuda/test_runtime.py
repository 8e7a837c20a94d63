"""csrc/runtime against a scripted CUDA, for states that a real GPU cannot be put in at will."""

import ctypes
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OUT_OF_MEMORY = 2
PASSING_ERRORS = {"out of memory": OUT_OF_MEMORY, "busy": 46, "not ready": 802}
NO_CODE_ERRORS = {
    "invalid function": 98,
    "no image": 209,
    "invalid PTX": 218,
    "no JIT compiler": 221,
    "PTX too new": 222,
    "JIT disabled": 223,
}
NO_CONTEXT, PRIMARY, GREEN = range(3)
UNKNOWN, AMPERE, HOPPER = range(3)


class Script(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int)
        for name in (
            *("loading_error", "attribute_error", "last_error", "context", "largest_cluster"),
            *("shared_limit", "missing_clocks", "capability", "probes"),
            *("fraction_bits", "step", "truncates", "mma_clocks"),
        )
    )


class Runtime:
    def __init__(self, path):
        self.library = ctypes.CDLL(path)
        self.script = Script.in_dll(self.library, "script")
        self.set(
            largest_cluster=8, capability=90, fraction_bits=25, step=16, truncates=1, mma_clocks=6
        )

    def set(self, **fields):
        for name, value in fields.items():
            setattr(self.script, name, value)

    def call(self, name, *arguments):
        function = self.library[name]
        function.restype = ctypes.c_char_p
        message = function(*arguments)
        assert self.script.last_error == 0, "torch's next check would raise our error"
        if message:
            raise RuntimeError(message.decode())

    def facts(self):
        code, cluster = ctypes.c_int(-1), ctypes.c_int(-1)
        self.call("read_facts", ctypes.byref(code), ctypes.byref(cluster))
        return {"code": code.value, "cluster": cluster.value}

    def tensor_cores(self):
        values = ctypes.c_double(), ctypes.c_double(), ctypes.c_int(), ctypes.c_int()
        self.call("read_tensor_cores", *map(ctypes.byref, values))
        ratio, float64_ratio, sums, has_mma = (x.value for x in values)
        assert float64_ratio == 1 / 64
        assert has_mma == (sums >= AMPERE)
        return ratio, sums


@pytest.fixture(scope="module")
def library_bytes(tmp_path_factory):
    library = tmp_path_factory.mktemp("fake_cuda") / "runtime.so"
    flags = "-std=c++17 -shared -fPIC -Wno-narrowing -Itests/fake_cuda -Icsrc -x c++"
    sources = ["csrc/core/architecture.cpp", "csrc/runtime/runtime.cu", "tests/fake_cuda/calls.cpp"]
    subprocess.run(["g++", *flags.split(), *sources, "-o", library], cwd=ROOT, check=True)
    return library.read_bytes()


@pytest.fixture
def runtime(library_bytes, tmp_path):
    """A copy of its own, since the runtime remembers what it has read."""
    (tmp_path / "runtime.so").write_bytes(library_bytes)
    return Runtime(tmp_path / "runtime.so")


@pytest.mark.parametrize("error", PASSING_ERRORS.values(), ids=PASSING_ERRORS)
@pytest.mark.parametrize(
    "step, doing", [("loading_error", "loading the kernels"), ("attribute_error", "raising a")]
)
def test_a_passing_error_on_first_use_is_raised_once(runtime, step, doing, error):
    setattr(runtime.script, step, error)
    with pytest.raises(RuntimeError, match=f"while {doing}.*: the scripted error"):
        runtime.facts()
    setattr(runtime.script, step, 0)
    assert runtime.facts() == {"code": 90, "cluster": 8}


@pytest.mark.parametrize("error", NO_CODE_ERRORS.values(), ids=NO_CODE_ERRORS)
def test_a_gpu_without_code_is_a_fact_and_no_error(runtime, error):
    runtime.script.loading_error = error
    assert runtime.facts() == {"code": 0, "cluster": 1}


@pytest.mark.parametrize("missing", range(4), ids=["none", "core", "memory", "both"])
def test_a_clock_of_zero_leaves_the_rates_sane(runtime, missing):
    runtime.script.missing_clocks = missing
    runtime.library.flops_for_each_byte.restype = ctypes.c_double
    assert 10 < runtime.library.flops_for_each_byte() < 100


def test_a_launch_raises_its_shared_limit_again_after_a_failure(runtime):
    runtime.script.attribute_error = OUT_OF_MEMORY
    with pytest.raises(RuntimeError, match="shared memory limit"):
        runtime.call("launch_with", 100_000)
    runtime.script.attribute_error = 0
    runtime.call("launch_with", 100_000)
    assert runtime.script.shared_limit == 100_000


@pytest.mark.parametrize("before, after", [(NO_CONTEXT, PRIMARY), (GREEN, GREEN)])
def test_a_context_is_bound_only_where_there_is_none(runtime, before, after):
    runtime.script.context = before
    runtime.facts()
    assert runtime.script.context == after


@pytest.mark.parametrize("largest, used", [(0, 1), (1, 1), (2, 2), (3, 2), (4, 4), (7, 4), (8, 8)])
def test_clusters_fit_each_contexts_share_of_the_gpu(runtime, largest, used):
    assert runtime.facts()["cluster"] == 8
    runtime.script.context, runtime.script.largest_cluster = GREEN, largest
    assert runtime.facts()["cluster"] == used
    runtime.script.context, runtime.script.largest_cluster = PRIMARY, 8
    assert runtime.facts()["cluster"] == 8


def test_a_launch_fails_if_static_and_dynamic_shared_memory_pass_the_gpus(runtime):
    runtime.call("launch_with", (99 << 10) - 1000)
    with pytest.raises(RuntimeError, match="needs 101377 bytes of shared memory"):
        runtime.call("launch_with", (99 << 10) - 999)


@pytest.mark.parametrize("slack", [1, 1.25])
@pytest.mark.parametrize(
    ("capability", "clocks", "ratio"),
    [
        (75, 16, 4),
        (75, 32, 2),
        (80, 8, 8),
        (89, 16, 2),
        (89, 32, 1),
        (90, 7, 7.4),
        (90, 16, 1.85),
        (100, 8, 14),
        (120, 16, 2),
        (120, 32, 1),
    ],
    ids=[
        "T4",
        "RTX 2080",
        "A100",
        "L40S",
        "RTX 4090",
        "H100",
        "H20",
        "B200",
        "RTX PRO 6000",
        "RTX 5090",
    ],
)
def test_the_rate_is_the_cards_own_and_not_moved_by_a_slow_reading(
    runtime, capability, clocks, ratio, slack
):
    runtime.set(capability=capability, mma_clocks=round(clocks * slack))
    assert runtime.tensor_cores()[0] == ratio


@pytest.mark.parametrize(
    ("reading", "sums"),
    [
        ({}, HOPPER),
        ({"fraction_bits": 24, "step": 8}, AMPERE),
        ({"capability": 75, "step": 8}, HOPPER),
        ({"step": 8}, UNKNOWN),
        ({"fraction_bits": 24}, UNKNOWN),
        ({"fraction_bits": 23, "step": 8}, UNKNOWN),
        ({"fraction_bits": 27}, UNKNOWN),
        ({"truncates": 0}, UNKNOWN),
    ],
    ids=str,
)
def test_tensor_cores_count_only_if_they_add_in_a_known_way(runtime, reading, sums):
    runtime.set(**reading)
    assert runtime.tensor_cores()[1] == sums


def test_a_gpu_without_mma_sync_is_not_probed(runtime):
    runtime.set(capability=70)
    assert (runtime.tensor_cores(), runtime.script.probes) == ((0, UNKNOWN), 0)


def test_the_probe_runs_once_for_all_contexts(runtime):
    for context in (PRIMARY, PRIMARY, GREEN):
        runtime.set(context=context)
        assert (runtime.tensor_cores()[1], runtime.script.probes) == (HOPPER, 1)
