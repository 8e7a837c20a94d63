"""What the one route does for every op: on a full GPU, for a small call, in another torch."""

import contextlib
import importlib
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.profiler import profile

import torch_sgemm
from tests.attention.routes import fused_op
from tests.convolution.routes import cudnn_tf32
from tests.support.backend import StandIn, skip
from tests.support.routes import deterministic, run_python
from tests.support.stand_in.products import multiply
from tests.support.tensors import assert_near, precise, randn
from torch_sgemm import _enable, _torch_private, enable

aten = torch.ops.aten


def in_groups(a, b):
    return F.grouped_mm(a, b, offs=torch.tensor([3, 8], dtype=torch.int32))


# Each needs some workspace, however little room there is.
NEED_WORKSPACE = {
    "grouped_mm": (in_groups, [(8, 4), (2, 4, 4)]),
    "convolution": (F.conv1d, [(2, 3, 9), (4, 3, 3)]),
    "scaled_dot_product_attention": (fused_op, [(2, 2, 5, 8)] * 3),
    "lu_factor": (lambda a: torch.linalg.lu_factor(a).LU, [(600, 3)]),
    "qr": (torch.linalg.qr, [(1100, 3)]),
}


@pytest.mark.parametrize("line", NEED_WORKSPACE)
def test_a_full_gpu_leaves_the_call_to_torch_unless_it_is_to_be_deterministic(line):
    function, shapes = NEED_WORKSPACE[line]
    inputs = randn("cpu", *shapes)
    with StandIn(free_bytes=0), cudnn_tf32(False):
        # The CPU has no fused attention to pass it on to.
        with contextlib.suppress(NotImplementedError):
            with enable() as counts:
                result = function(*inputs)
            assert_near(result, function(*inputs))
        with enable(), deterministic(), pytest.raises(torch.OutOfMemoryError):
            function(*inputs)
    assert f"{line}: 0 taken, 1 left to torch\n  1 because there is no memory" in counts.report()


def test_a_product_does_without_workspace_unless_its_kernel_is_named():
    x = torch.empty(4096, 4096)

    def launch_of(kernel, **options):
        with StandIn(kernels={"product": skip}, **options) as gpu, enable(kernel):
            x @ x
        (launch,) = gpu.launches
        return launch

    usual = launch_of("auto")
    assert usual.workspace[1] > 1 << 24
    assert launch_of("auto", scratch_cap=1 << 24).workspace[1] <= 1 << 24
    assert launch_of("auto", free_bytes=0).workspace[1] == 0
    with pytest.raises(torch.OutOfMemoryError):
        launch_of(usual.kernel, free_bytes=0)
    with deterministic(), pytest.raises(torch.OutOfMemoryError):
        launch_of("auto", free_bytes=0)


@pytest.mark.parametrize(
    ("call", "is_in_place"),
    [
        (lambda c, a: torch.addmm(c, a, a), False),
        (lambda c, a: torch.addmm(c, a, a, out=torch.empty_like(c)), False),
        (lambda c, a: torch.addmm(c, a, a, out=c), True),
        (lambda c, a: c.addmm_(a, a), True),
    ],
)
@pytest.mark.parametrize("full_at", [1, 2])
def test_torch_takes_over_only_while_no_operand_is_lost(call, is_in_place, full_at):
    def until_full(launch):
        if len(gpu.problems) == full_at:
            raise MemoryError
        multiply(launch)

    c, a = randn("cpu", (8, 8), (8, 8), dtype=torch.complex64)
    expected = call(precise(c), precise(a))
    with StandIn(kernels={"product": until_full}, scratch_cap=a.nbytes) as gpu, enable() as counts:
        if is_in_place and full_at > 1:
            with pytest.raises(torch.OutOfMemoryError):
                call(c, a)
        else:
            assert_near(call(c, a), expected)
            assert "1 because there is no memory for copies" in counts.report()


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        (aten.mm, [(8, 8), (8, 8)]),
        (aten.addmv, [(8,), (8, 8), (8,)]),
        (aten._efficient_attention_forward, [*[(2, 5, 2, 8)] * 3, *[None] * 5, 0.0, 0, True]),
        (aten.convolution, [(2, 3, 6), (4, 3, 3), (4,), [1], [0], [1], False, [0], 1]),
        (aten.convolution, [(2, 3, 6), (4, 3, 1), (4,), [1], [0], [1], False, [0], 1]),
    ],
    ids=["mm", "addmv", "attention", "convolution", "pointwise"],
)
def test_a_small_call_asks_torch_only_for_its_results(op, arguments):
    values = [torch.randn(x) if isinstance(x, tuple) else x for x in arguments]
    with StandIn() as gpu, cudnn_tf32(False), enable(), profile() as ran:
        op(*values)
    inner = {event.name.removeprefix("aten::") for event in ran.function_events[1:]}
    assert gpu.launches and inner <= {"empty", "empty_strided", "_convolution", "_nnpack_available"}


def test_this_torch_has_all_that_we_use():
    with enable() as counts:
        assert counts.report() == "No product of CUDA tensors was called."


def test_an_op_that_torch_lacks_or_has_changed_is_reported():
    run_python("""
        import torch_sgemm
        from torch_sgemm._extension import _C

        for op in ["no_such_op", "dot", "cos"]:
            _C.override_as_unary(op)
        assert torch_sgemm.enable().report().splitlines()[1:] == [
            f"This torch has no aten::{op} as we know it, so its calls are torch's."
            for op in ["no_such_op", "dot"]
        ]
    """)


def test_a_private_function_that_torch_lacks_is_reported_and_done_without(monkeypatch):
    monkeypatch.delattr(torch.utils._contextlib, "context_decorator")
    spec = _torch_private.__spec__
    spec.loader.exec_module(without := importlib.util.module_from_spec(spec))
    for name in ("MISSING", "context_decorator"):
        monkeypatch.setattr(_enable, name, getattr(without, name))
    counts = enable()
    assert counts(torch_sgemm.is_enabled)() and not torch_sgemm.is_enabled()
    assert "no torch.utils._contextlib.context_decorator, so @enable()" in counts.report()


def test_torchs_private_names_stand_in_one_file_for_each_language():
    root = Path(__file__).parents[2]
    in_cpp = (
        r"\bautograd::|dynamo::|at::native|c10::impl|at::(_ops::)?_(?!ops)|(\.|->)(_|unsafe)\w+\("
    )
    in_python = r"\btorch(?!\.ops\.sgemm)(\.\w+)*\._[A-Za-z]"
    for pattern, paths in [(in_cpp, "csrc/torch/*/*"), (in_python, "torch_sgemm/**/*.py")]:
        users = {path.stem for path in root.glob(paths) if re.search(pattern, path.read_text())}
        assert {stem.lstrip("_") for stem in users} == {"torch_private"}
