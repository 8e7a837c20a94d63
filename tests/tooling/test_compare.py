"""compare(), and the profile that it shares with `run --profile`."""

import dataclasses
import itertools
import math
import random
import re
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import DeviceType

import torch_sgemm
from tests.convolution.routes import cudnn_tf32
from tests.support.backend import StandIn, adjusted
from torch_sgemm import compare, enable, is_enabled
from torch_sgemm._extension import _C
from torch_sgemm._tools.observe import compare as comparing
from torch_sgemm._tools.observe import profiler
from torch_sgemm._tools.observe.profile import _ADVICE, Kernel, Profile

pytestmark = pytest.mark.usefixtures("switch")
ADD = "void at::native::vectorized_elementwise_kernel<4>"


@pytest.fixture(autouse=True)
def _few_rounds(monkeypatch):
    monkeypatch.setattr(comparing, "_MOST_ROUNDS", 4)


def lines_of(x):
    return [" ".join(line.split()) for line in str(x).splitlines()]


def kinds_of(profile):
    return {(x["kind"], x["op"], x["left_because"]) for x in profile.records()}


def test_both_ways_take_turns_from_the_same_random_state(monkeypatch):
    order = []

    def timed(step):
        order.append(is_enabled())
        return 0.001 if is_enabled() else 0.003, step()

    monkeypatch.setattr(comparing, "timed", timed)
    torch.manual_seed(0)
    found = compare(lambda: (torch.rand(3), random.random(), np.random.rand(2)))
    assert (found.gain, found.difference) == (3, 0) and "repeat" not in str(found)
    assert lines_of(found)[0] == "gain 3.00x: 3.00 ms in torch, 1.00 ms under enable()"
    assert "took none of its calls" in str(found) and repr(found) == str(found)
    assert order[-9:-1] == [False, True, True, False] * 2
    after = torch.rand(3)
    torch.manual_seed(0)
    assert torch.equal(after, [torch.rand(3), torch.rand(3)][1])


@dataclasses.dataclass(slots=True)
class Slotted:
    x: object


def with_a_cycle(x):
    whole = SimpleNamespace(x=x, module=math, text="words")
    whole.itself = whole
    return whole


@pytest.mark.parametrize(
    ("wrap", "place"),
    [
        (lambda x: [1, {"a": (None, x)}], "[1]['a'][1]"),
        (lambda x: Slotted(x.numpy()), ".x"),
        (with_a_cycle, ".x"),
        (lambda x: (float(x[1]) for _ in "a"), "[0]"),
        (lambda x: SimpleNamespace(x=x, batches=itertools.count()), ".x"),
        (lambda x: [x.to_sparse()], "[0]"),
        (lambda x: [(x * 1j).conj()], "[0]"),
        (lambda x: [(x * 10).long()], "[0]"),
        (lambda x: [torch.cat([x, torch.tensor([math.nan, math.inf])])], "[0]"),
    ],
)
def test_results_are_compared_in_any_nesting(wrap, place):
    x = torch.zeros(2)  # which each call overwrites
    found = compare(lambda: wrap(x.copy_(torch.tensor([0, 5 if is_enabled() else 4]))))
    assert found.difference == 0.25 and f"2.5e-01, norm-wise, in step(){place}" in str(found)


def test_a_lazy_result_is_computed_under_the_switch():
    assert compare(lambda: (4 + is_enabled() for _ in "a")).difference == 0.25


@pytest.mark.parametrize("ours", [math.nan, [1, 1], torch.ones(2), None])
def test_a_result_of_another_kind_differs_without_limit(ours):
    assert compare(lambda: ours if is_enabled() else 1).difference == math.inf


def test_it_says_if_a_step_gives_nothing_or_does_not_repeat_itself():
    nothing = compare(lambda: None)
    assert math.isnan(nothing.difference) and "returns no numbers" in str(nothing)
    assert "does not repeat itself even in torch" in str(compare(torch.ones(1).sin_))
    with pytest.raises(TypeError, match=r"got a Tensor.*lambda"):
        compare(torch.ones(1))


@pytest.mark.parametrize("kernel", [None, "ieee"])
def test_it_restores_the_switch_even_after_an_exception(kernel):
    enable(kernel) if kernel else torch_sgemm.disable()
    seen = set()
    compare(lambda: seen.add(torch_sgemm._switch.current_kernel()))
    with pytest.raises(ZeroDivisionError):
        compare(lambda: 1 / (not is_enabled()))
    assert seen == {None, "auto"} and torch_sgemm._switch.current_kernel() == kernel


def mixed_step(device):
    size = 1024 if device == "cuda" else 16
    x = torch.randn(size, size, device=device, requires_grad=True)
    rnn, images = torch.nn.GRU(8, 8, device=device), torch.randn(2, 3, 9, device=device)

    def step():
        torch.autograd.grad((x @ x).sin().sum(), x)
        x.double() @ x.double(), F.conv1d(images, images), rnn(x[:, :8])
        return comparing.timed(int)

    return step


EXPECTED = {
    ("ours", "mm", None),
    ("left to torch", "mm", "the dtype is not float32 or complex64"),
    ("not replaced", "gru", None),
    ("not replaced", "sin", None),
    ("not replaced", "cos", None),  # in the backward pass
    ("idle", None, None),
}


def test_each_stretch_of_time_gets_its_op():
    with StandIn(), cudnn_tf32(True), enable():
        profile = profiler.profile_of(mixed_step("cpu"), on_gpu=False)
    assert kinds_of(profile) >= EXPECTED
    assert not {"matmul", "conv1d", "empty"} & {
        op for kind, op, _ in kinds_of(profile) if kind == "ours"
    }
    assert any(op == "convolution" and "cuDNN" in why for _, op, why in kinds_of(profile) if why)
    assert _C.timeline_size() == 0


@pytest.mark.gpu
def test_each_kernel_gets_its_op():
    step = mixed_step("cuda")
    with cudnn_tf32(True), adjusted(take_product=True), enable():
        step()
        profile = profiler.profile_of(step, on_gpu=True)
    assert kinds_of(profile) >= EXPECTED and not profile.note
    assert not [op for _, op, _ in kinds_of(profile) if op in ("products", "element-wise kernels")]


@pytest.mark.gpu
def test_a_large_product_differs_in_its_last_bits():
    with adjusted(take_product=True):
        found = compare(lambda: torch.randn(4096, 4096, device="cuda").matrix_power(3))
    assert 0 < found.difference < 1e-5 and "repeat" not in str(found)
    assert any(line.startswith("mm ") for line in lines_of(found))


def event(device, name, start, length, correlation, thread=0):
    fields = {"device_type": device, "name": name, "start_ns": start, "duration_ns": length}
    fields |= {"correlation_id": correlation, "device_resource_id": thread}
    fields |= {"device_index": 0, "is_user_annotation": False}
    return SimpleNamespace(**{key: lambda x=x: x for key, x in fields.items()})


def test_a_kernel_belongs_to_the_op_that_its_thread_was_in_at_its_launch():
    marks = [
        (10, 1, 2**32 - 5, "mm", ""),
        (12, 2, 7, "aten::sin", None),
        (20, 1, 2**32 - 5, "", None),
    ]
    launches = [(9, 1), (14, -5), (14, 2), (30, 1), (1, 1), (14, 99)]
    events = [event(DeviceType.CUDA, "k", 100, 9, i) for i in range(len(launches))]
    events += [event(DeviceType.CPU, "", t, 4, i, who) for i, (t, who) in enumerate(launches)]
    events.append(event(DeviceType.CUDA, "unfinished", 0, 0, 0))
    ops = [kernel.op for kernel in profiler.kernels_with_ops(events, marks)]
    assert ops == ["mm", "mm", "aten::sin", "", "", ""]


def test_each_piece_of_advice_is_for_a_reason_that_the_binding_gives():
    sources = Path(__file__).parents[2].glob("csrc/torch/*/*")
    reasons = re.findall(r'Reason k\w+ =\s+"(.*)"', "".join(map(Path.read_text, sources)))
    assert [words for words in _ADVICE if not any(words in x for x in reasons)] == []


def test_the_table_and_its_advice():
    profile = Profile()
    profile.add(
        [
            Kernel(0, 10, "sgemm::split", "mm", ""),
            Kernel(5, 20, "sgemm::multiply", "mm", ""),  # which starts early
            Kernel(20, 25, "sgemm::attention::forward"),
            Kernel(25, 55, "wgrad", "convolution, weight's gradient", "cuDNN may use TF32"),
            Kernel(55, 61, ADD, "aten::add"),
            Kernel(66, 79, ADD, "aten::gelu"),
            Kernel(200, 215, "triton_poi_fused_add"),  # which is loaded first
            Kernel(220, 300, ADD, "verify"),
            Kernel(400, 406, ADD, "aten::add"),
        ]
    )
    *table, first, second = lines_of(profile)
    assert table[2:] == [
        *("ours 25%", "mm 20%", "attention 5%"),
        *("left to torch 30%", "convolution 30% cuDNN may use TF32"),
        *("not replaced 40%", "compiled kernels 15%", "gelu 13%", "add 12%"),
        *("idle 5%", "", "What would help most:"),
    ]
    assert "30%" in first and "allow_tf32 = False" in first
    assert "25%" in second and "torch.compile" in second
    profile.set_total(950)
    assert profile.advice()[0].startswith("The GPU waits for the host for 90%")


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (Kernel(0, 1, "RNN_blockPersist", "aten::gru"), "100% of the time is in gru, which"),
        (Kernel(0, 1, "gemm", "mm", "TF32 is allowed"), "set_float32_matmul_precision"),
        (Kernel(0, 1, "fmha", "attention", "torch is faster at these sizes"), "a larger batch"),
        (Kernel(0, 1, "dgrad", "conv", "torch is faster on this depthwise sum"), "depthwise sum"),
        (Kernel(0, 1, "sgemm::a", "mm", ""), "our kernels have 100%"),
    ],
)
def test_other_advice(kernel, words):
    profile = Profile()
    profile.add([kernel])
    assert words in profile.advice()[0]


def test_a_main_thread_that_cannot_be_paused_ends_the_profile(monkeypatch):
    monkeypatch.setattr(profiler, "_LONGEST_WINDOW", 0)
    monkeypatch.setattr(profiler, "_PATIENCE", 0.01)
    monkeypatch.setattr(_C, "ask_for_pause", lambda on_gpu: False)
    assert "ran no Python" in profiler.profile_of(lambda: time.sleep(0.3), on_gpu=False).note


def test_a_long_run_is_summed_in_windows(monkeypatch):
    monkeypatch.setattr(profiler, "_MOST_EVENTS", 30)
    monkeypatch.setattr(profiler, "_POLL", 0.001)
    monkeypatch.setattr(profiler, "_LONGEST_WINDOW", 1000)  # so only their size ends them
    x, windows, add = torch.ones(1), [], Profile.add
    monkeypatch.setattr(Profile, "add", lambda *a: windows.append(len(a[1])) or add(*a))

    def program():
        deadline = time.monotonic() + 60
        for function in (torch.sin, torch.cos):
            enough = len(windows) + 3
            while len(windows) < enough and time.monotonic() < deadline:
                function(x)

    profile = profiler.profile_of(program, on_gpu=False)
    assert len(windows) >= 6 and set(profile.kernels) == {"aten::sin", "aten::cos"}
    assert profile.note.startswith("from samples")


@pytest.mark.gpu
def test_every_window_sees_both_threads_and_so_does_a_later_profiler(monkeypatch):
    monkeypatch.setattr(profiler, "_MOST_EVENTS", 1000)
    monkeypatch.setattr(profiler, "_REST", 0)
    x, windows, add = torch.ones(1 << 22, device="cuda", requires_grad=True), [], Profile.add
    monkeypatch.setattr(Profile, "add", lambda *a: windows.append({k.op for k in a[1]}) or add(*a))

    def program():
        deadline = time.monotonic() + 60
        while len(windows) < 12 and time.monotonic() < deadline:
            x.sin().sum().backward()

    profile = profiler.profile_of(program, on_gpu=True)
    assert len(windows) >= 12, profile.note
    assert all({"aten::sin", "aten::cos"} <= ops for ops in windows[:12]), windows
    assert profiler.profile_of(lambda: comparing.timed(x.sin), on_gpu=True).kernels


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_gives_way_to_the_programs_own_profiler(device):
    x, before = torch.ones(1, device=device), torch.autograd.profiler._prepare_profiler

    def program():
        with torch.profiler.profile(acc_events=True) as own:
            x.sin()
            inner = profiler.profile_of(x.cos, x.is_cuda)
        assert "aten::sin" in {event.name for event in own.events()}
        assert str(inner) == "There is no profile: another profiler is running."

    assert "a profile of its own" in profiler.profile_of(program, x.is_cuda).note
    assert torch.autograd.profiler._prepare_profiler is before
