"""The profile of `run --profile` and of compare()."""

import re
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import DeviceType

from tests.convolution.routes import cudnn_tf32
from tests.support.backend import StandIn, adjusted
from torch_sgemm import enable
from torch_sgemm._extension import _C
from torch_sgemm._tools.observe import kernel_classes, profiler
from torch_sgemm._tools.observe.profile import _ADVICE, Kernel, Profile
from torch_sgemm._tools.timing import timed

pytestmark = pytest.mark.usefixtures("switch")
ADD = "void at::native::vectorized_elementwise_kernel<4>"
CSRC = Path(__file__).parents[2] / "csrc"


def lines_of(x):
    return [" ".join(line.split()) for line in str(x).splitlines()]


def kinds_of(profile):
    return {(x["kind"], x["op"], x["left_because"]) for x in profile.records()}


def mixed_step(device):
    size = 1024 if device == "cuda" else 16
    x = torch.randn(size, size, device=device, requires_grad=True)
    rnn, images = torch.nn.GRU(8, 8, device=device), torch.randn(2, 3, 9, device=device)

    def step():
        torch.autograd.grad((x @ x).sin().sum(), x)
        x.double() @ x.double(), F.conv1d(images, images), rnn(x[:, :8])
        return timed(int)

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
    sources = CSRC.glob("torch/*/*")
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
    assert profiler.profile_of(lambda: timed(x.sin), on_gpu=True).kernels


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


@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        ("gemm", "our products"),
        ("attention", "our attention"),
        ("conv", "our convolutions"),
        ("linalg", "our solvers"),
    ],
)
def test_each_kernel_of_ours_is_in_its_class(folder, expected):
    kernels = []
    for path in (CSRC / folder).rglob("*.cu*"):
        source = path.read_text()
        names = re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)\(", source)
        assert len(names) == source.count("__global__")
        scope = "::".join(dict.fromkeys(re.findall(r"^namespace ([\w:]+) \{", source, re.M)))
        kernels += [f"void {scope}::(anonymous namespace)::{name}<4>(int)" for name in names]
    assert {kernel_classes.class_of(kernel) for kernel in kernels} == {expected}


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        ("ampere_sgemm_128x64_nn", "cuBLAS/cuSOLVER"),
        ("void cutlass::Kernel2<cutlass_80_simt_sgemm_256x128_8x4_tn_align1>", "cuBLAS/cuSOLVER"),
        ("sm80_xmma_gemm_f32f32_f32f32_f32_nn_n_tilesize128x128x8_stage3", "cuBLAS/cuSOLVER"),
        ("void kernel<getrf_wo_pivot_params_<float, 0, 256, 1, 64, 64>>", "cuBLAS/cuSOLVER"),
        ("void geqr2_gmem_domino<float, float, 9>", "cuBLAS/cuSOLVER"),
        ("sm80_xmma_fprop_implicit_gemm_f32f32_f32f32_f32_nchwkcrs_nchw", "cuDNN"),
        ("void implicit_convolve_sgemm<float, float, 1024, 5, 5, 3, 3, 3, 1>", "cuDNN"),
        ("void LSTM_elementWise_fp<float, float, float>", "cuDNN"),
        ("void cudnn::bn_fw_tr_1C11_kernel_NCHW<float, float, int, 512, true>", "element-wise"),
        ("void at::native::vectorized_elementwise_kernel<4>", "element-wise"),
        ("triton_poi_fused_addmm_gelu_2", "element-wise"),
        ("triton_poi_fused__scaled_dot_product_flash_attention_1", "element-wise"),
        ("Memcpy DtoD (Device -> Device)", "element-wise"),
        ("fmha_cutlassF_f32_aligned_64x64_rf_sm80", "torch's attention"),
        ("void regular_fft<128u, EPT<8u>, 32u, 4u>", "other"),
    ],
)
def test_other_kernels_are_in_their_classes(kernel, expected):
    assert kernel_classes.class_of(kernel) == expected
