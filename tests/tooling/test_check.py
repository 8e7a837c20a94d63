import math
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_sgemm
from tests.support.backend import VOLTA
from tests.tooling.small_ops import replace_by_name
from torch_sgemm._tools.bench import gpu
from torch_sgemm._tools.cli.check_tensors import read_operands
from torch_sgemm._tools.linalg.decompositions import RAISED
from torch_sgemm._tools.ops import OPS, PRODUCTS
from torch_sgemm._tools.products.recomputed import recomputed_share
from torch_sgemm._tools.program import UserError

WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
NARROWER = {wide: narrow for narrow, wide in WIDER.items()}
TOO_LARGE = "over 2^31 outputs"


def keep_only(monkeypatch, op, *names):
    monkeypatch.setattr(op, "hard_inputs", {name: op.hard_inputs[name] for name in names})


@pytest.fixture
def with_kernels(invented_gpu, monkeypatch):
    """The invented GPU runs every op. Where torch's own error sets the limit, and so torch could
    not fail, float64 stands in for our kernels."""

    def rounded(op):
        def call(inputs):
            with sdpa_kernel(SDPBackend.MATH):
                outputs = op.baseline(inputs.map(lambda x: x.to(WIDER.get(x.dtype, x.dtype))))
            if RAISED in outputs:  # by LAPACK, at a zero pivot that float32 may not meet
                return op.baseline(inputs)
            return {name: x.to(NARROWER.get(x.dtype, x.dtype)) for name, x in outputs.items()}

        return call

    for op in OPS.values():
        monkeypatch.setattr(op, "runs_on", lambda facts: True)
        if not op.has_fixed_bound:
            replace_by_name(monkeypatch, op, rounded(op))


@pytest.fixture
def check(op, command, with_kernels):
    return lambda: command("check --kernels auto" if op is PRODUCTS else f"check --{op.name}")


@pytest.mark.slow
def test_right_results_pass_on_every_hard_input(op, check, monkeypatch):
    keep_only(monkeypatch, op, *(name for name in op.hard_inputs if name != TOO_LARGE))
    run = check()
    assert run.status == 0, run.out
    assert run.lines[-1] == f"{len(op.hard_inputs)} passed, 0 failed, 0 skipped."


def test_a_fault_is_named_and_an_input_that_does_not_fit_is_marked(op, check, monkeypatch):
    def too_large(device):
        raise torch.OutOfMemoryError

    def faulty(inputs, right=op.by_name):
        outputs = right(inputs)
        return outputs | {"result": outputs["result"] * (1.01 if inputs is bad else 1)}

    good, bad, *_ = next(iter(op.hard_inputs.values()))("cpu")
    inputs = {"good": lambda _: [good], "one_bad": lambda _: [good, bad, good], "large": too_large}
    monkeypatch.setattr(op, "hard_inputs", inputs)
    replace_by_name(monkeypatch, op, faulty)
    run = check()
    assert (run.status, run.lines[-1]) == (1, "1 passed, 1 failed, 1 skipped.")
    (line,) = (line for line in run.lines if "FAILED" in line)
    assert line.startswith("one bad ") and ("auto" if op is PRODUCTS else "result") in line
    assert any(x.startswith("large - ") and x.endswith("out of memory") for x in run.lines)


@pytest.mark.parametrize(
    ("options", "titles"),
    [
        ("", ["input", *list(OPS)[1:]]),
        ("--solvers --attention", ["attention", "solvers"]),
        ("--kernels auto", ["input"]),
    ],
)
def test_options_choose_the_ops(command, with_kernels, monkeypatch, options, titles):
    for op in OPS.values():
        keep_only(monkeypatch, op)
    lines = command(f"check {options}").lines
    assert [x.split()[0] for x in lines if x.endswith(("worst from", "worst in"))] == titles


@pytest.mark.parametrize("name", ["attention", "convolutions", "solvers"])
def test_an_op_that_is_left_to_torch_is_not_checked(command, invented_gpu, name):
    invented_gpu.facts = VOLTA
    run = command(f"check --{name}")
    assert f"{name}: left to torch" in run.out
    assert (run.status, run.lines[-1]) == (0, "0 passed, 0 failed, 0 skipped.")


@pytest.mark.parametrize("option", ["--kernels auto", "--tensors own.pt"])
def test_options_for_products_are_refused(command, option):
    run = command(f"check --attention {option}")
    assert (run.status, "--attention takes no --tensors or --kernels" in run.err) == (2, True)


def test_faulty_kernels_are_named(command, invented_gpu, monkeypatch):
    names = ["normal", "strides (65, 1)", "K = 0, into a dirty out", "beta = 0 and a NaN addend"]
    keep_only(monkeypatch, PRODUCTS, *names)

    def matmul(a, b, kernel, out):
        if kernel == "smem":  # ignores strides, and skips an empty sum
            a = a.as_strided(a.shape, (a.shape[1], 1))
            return a @ b if a.shape[1] else out
        return a @ b

    def addmm(c, a, b, alpha, beta, kernel):
        return alpha * a @ b + (beta * c if beta or kernel == "ieee" else 0)

    monkeypatch.setattr(torch_sgemm, "matmul", matmul)
    monkeypatch.setattr(torch_sgemm, "addmm", addmm)
    run = command("check --kernels smem,ieee,auto")
    assert (run.status, run.lines[-1]) == (1, "1 passed, 3 failed, 0 skipped.")
    blamed = [line.partition("FAILED: ")[2] for line in run.lines if "FAILED" in line]
    assert blamed == ["smem", "smem", "ieee"]


def test_bias_and_asymmetry_are_caught(command, invented_gpu, monkeypatch):
    def matmul(a, b, kernel):
        exact = a.double() @ b.double()
        if kernel == "smem":
            exact *= 1 - 2.0**-26
        if kernel == "ieee":
            exact[0, 1] *= 1 + 2.0**-22
        return exact.float()

    keep_only(monkeypatch, PRODUCTS, "bias: normal", "symmetry of x @ x.T")
    monkeypatch.setattr(torch_sgemm, "matmul", matmul)
    run = command("check --kernels smem,ieee,auto")
    assert [line.partition("FAILED: ")[2] for line in run.lines if "FAILED" in line] == [
        "smem",
        "ieee",
    ]


def test_own_tensors(command, invented_gpu, monkeypatch):
    weight = torch.nn.Parameter(torch.ones(5, 4))
    torch.save({"A": torch.full((2, 3, 4), math.pi), "B": weight.T}, "own.pt")
    monkeypatch.setattr("torch_sgemm._tools.cli.check_tensors.recomputed_share", lambda a, b: 0.25)
    run = command("check --tensors own.pt")
    assert run.status == 0 and "recomputes 25.0000%" in run.out
    assert any(line.startswith("6x5x4 NT torch") for line in run.lines)
    monkeypatch.setattr(torch_sgemm, "matmul", lambda a, b, kernel: a.half().float() @ b)
    assert command("check --tensors own.pt").status == 1


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((4,), (4,)), ((3, 4), (4,)), ((4,), (2, 4, 5)), ((2, 1, 3, 4), (6, 4, 5))],
)
def test_operands_keep_their_product(tmp_path, a_shape, b_shape):
    a, b = (torch.arange(float(math.prod(shape))).view(shape) for shape in (a_shape, b_shape))
    torch.save((a, b), tmp_path / "own.pt")
    x, y = read_operands(tmp_path / "own.pt")
    assert x.dim() == y.dim() <= 3
    assert torch.equal((x @ y).flatten(), (a @ b).flatten())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (torch.ones(2, 2), "holds one Tensor"),
        ({"x": 1, "w": 2}, "has the keys x, w"),
        ([torch.ones(2, 2), 3], "B is of type int"),
        ([torch.ones(2, 2).double(), torch.ones(2, 2)], "A must be dense float32.*float64"),
        ([torch.ones(2, 0), torch.ones(0, 2)], "nothing to multiply"),
        ([torch.ones(2, 3), torch.ones(4, 3)], r"\(2, 3\) cannot be .* \(4, 3\).*weight.T"),
        ([torch.ones(2, 3, 3), torch.ones(4, 3, 3)], "cannot be multiplied"),
        ([Path("an object"), torch.ones(2, 2)], "not plain tensors"),
    ],
)
def test_unusable_tensors(tmp_path, content, message):
    torch.save(content, tmp_path / "own.pt")
    with pytest.raises(UserError, match=message):
        read_operands(tmp_path / "own.pt")


@pytest.mark.parametrize("length", [0, 100])
def test_a_cut_file(tmp_path, length):
    path = tmp_path / "own.pt"
    torch.save([torch.ones(2, 2)] * 2, path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UserError, match="is damaged"):
        read_operands(path)


@pytest.mark.gpu
def test_on_the_gpu(op, command, monkeypatch):
    if op is PRODUCTS:
        keep_only(monkeypatch, op, "normal", "K = 0, into a dirty out", "beta = 0 and a NaN addend")
    count = len(op.hard_inputs) * op.runs_on(gpu.current().facts)
    run = command("check --kernels all" if op is PRODUCTS else f"check --{op.name}")
    assert run.lines[-1] == f"{count} passed, 0 failed, 0 skipped.", run.out


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "k"), [(256, 512), (256, 256), (1 << 16, 32), (1 << 14, 1024)])
def test_the_share_that_is_recomputed(command, m, k):
    """The tall ones would suit the variants that do not split A beforehand."""
    a = torch.ones(m, k)
    a[: m // 4] = math.inf
    torch.save([a, torch.ones(k, 128)], "own.pt")
    run = command("check --tensors own.pt")
    assert run.status == 0
    if "fp16x3" in gpu.current().usable_kernels():
        assert "recomputes 25.0000%" in run.out


@pytest.mark.gpu
def test_the_share_that_is_recomputed_of_a_gram_matrix():
    """Its workspace holds only one operand."""
    if "fp16x3" not in gpu.current().usable_kernels():
        pytest.skip("fp16x3 cannot run here")
    a = torch.ones(256, 512, device="cuda")
    a[:64] = math.inf
    assert recomputed_share(a, a.T) == 1 - 0.75**2
