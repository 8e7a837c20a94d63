"""enable(verify=True), on the stand-in and on a GPU."""

import itertools
import linecache
import math
import pickle
import re
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.attention.routes import fused_op, without_flash
from tests.convolution.routes import cudnn_tf32
from tests.support.backend import StandIn, adjusted
from tests.support.gpu_room import skip_unless_it_runs, with_peak_bytes
from tests.support.routes import on_each_device
from tests.support.stand_in import attention, memory, products
from tests.support.tensors import randn
from torch_sgemm import disable, enable
from torch_sgemm._tools.attention import references
from torch_sgemm._tools.observe import real_calls, verify
from torch_sgemm._tools.ops import OPS

pytestmark = pytest.mark.usefixtures("switch", "plain_cpu_convolutions")
linalg = torch.linalg


@pytest.fixture(autouse=True)
def _time_for_every_call(monkeypatch):
    monkeypatch.setattr(verify, "_ALLOWANCE", 1000)
    monkeypatch.setattr(real_calls, "_kept", kept_on_the_stand_in_too)
    with cudnn_tf32(False):
        yield


def kept_on_the_stand_in_too(seed, offset, first_head, scores, p, on_gpu=real_calls._kept):
    if scores.is_cuda:
        return on_gpu(seed, offset, first_head, scores, p)
    sizes = dict(zip(("batch", "heads", "queries", "keys"), scores.shape, strict=True))
    place = {"first_head": first_head, "heads_per_batch": sizes["heads"]}
    launch = SimpleNamespace(seed=seed, offset=offset, dropout_p=p, **sizes, **place)
    return torch.from_numpy(attention._kept(launch))


def taking_all(device):
    if device == "cpu":
        return StandIn()
    skip_unless_it_runs(*OPS)
    return adjusted(take=True, take_product=True)


def definite(x):
    return x + x.mT + 30 * torch.eye(x.size(-1), device=x.device)


def in_groups(a, b):
    return F.grouped_mm(a, b, offs=torch.tensor([0, 4, 8], dtype=torch.int32, device=a.device))


def grouped_queries(*inputs):
    with without_flash():
        return F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)


def packed(*inputs):
    starts = torch.tensor([[0, 0, 14, 24], [0, 2, 12, 24]]).to(inputs[0].device, torch.int32)
    return torch.ops.aten._efficient_attention_forward(*inputs, None, *starts, 14, 12, 0, 2, True)[
        0
    ]


def in_place(function):
    return lambda *inputs: function(*(x.detach().clone() for x in inputs))


HEADS = [(2, 4, 24, 8)] * 3
CALLS = {
    "linear": (F.linear, (6, 9), (7, 9), (7,)),
    "scaled": (lambda *x: torch.baddbmm(*x, alpha=-2, beta=3), (7,), (4, 6, 9), (4, 9, 7)),
    "vector": (torch.addmv, (6,), (6, 9), (9,)),
    "mv": (torch.mv, (6, 9), (9,)),
    "in place": (in_place(torch.Tensor.addmm_), (6, 7), (6, 9), (9, 7)),
    "relu": (in_place(torch._addmm_activation), (7,), (6, 9), (9, 7)),
    "gelu": (in_place(lambda *x: torch._addmm_activation(*x, use_gelu=True)), (7,), (6, 9), (9, 7)),
    "complex": (
        lambda c, a, b: torch.addmm(c * 1j, (a + 1j).conj(), b * (1 - 2j), alpha=1j, beta=2).real,
        *[(7,), (6, 9), (9, 7)],
    ),
    "cdist": (torch.cdist, (2, 1, 30, 9), (3, 7, 9)),
    "groups": (in_groups, (8, 4), (3, 4, 12)),
    "batches as groups": (F.grouped_mm, (3, 8, 4), (3, 4, 12)),
    "causal": (lambda *x: fused_op(*x, is_causal=True, scale=0.5), *HEADS),
    "bias": (fused_op, *HEADS, (4, 24, 24)),
    "dropout": (lambda *x: fused_op(*x, dropout_p=0.3), *HEADS),
    "packed": (packed, *[(1, 24, 4, 8)] * 3),
    "grouped queries": (grouped_queries, HEADS[0], *[(2, 2, 24, 8)] * 2),
    "conv1d": (lambda *x: F.conv1d(*x, dilation=2, groups=2), (4, 4, 9), (6, 2, 3), (6,)),
    "conv2d": (lambda *x: F.conv2d(*x, stride=2, padding=(1, 0)), (4, 4, 7, 6), (6, 4, 3, 2)),
    "transposed": (
        lambda *x: F.conv_transpose2d(*x, stride=2, output_padding=1),
        *[(4, 4, 3, 4), (4, 6, 3, 2), (6,)],
    ),
    "cholesky": (lambda a: linalg.cholesky(definite(a), upper=True), (2, 3, 12, 12)),
    "triangle": (
        lambda a, b: linalg.solve_triangular(a / 9, b, upper=False, left=False, unitriangular=True),
        *[(12, 12), (4, 5, 12)],
    ),
    "solved in place": (
        in_place(lambda a, b: linalg.solve_triangular(definite(a), b, upper=True, out=b)),
        *[(12, 12), (12, 5)],
    ),
    "cholesky_solve": (lambda a, b: torch.cholesky_solve(b, definite(a)), (12, 12), (12, 5)),
    "inverse": (in_place(lambda a: torch.cholesky_inverse(definite(a))), (12, 12)),
    "lu": (lambda a: linalg.lu_factor(a).LU, (2, 3, 12, 9)),
    "solve": (lambda a, b: linalg.solve(a + definite(a), b), (12, 12), (4, 12, 5)),
    "inv": (lambda a: linalg.inv(a + definite(a)), (2, 12, 12)),
    "qr": (lambda a: linalg.qr(a).Q, (2, 3, 12, 9)),
    "only R": (in_place(lambda a: linalg.qr(a, "r").R), (9, 12)),
    "complete qr": (in_place(lambda a: linalg.qr(a, "complete").Q), (12, 9)),
    "geqrf": (in_place(lambda a: torch.geqrf(a).a), (2, 12, 9)),
    "lstsq": (in_place(lambda *x: linalg.lstsq(*x, driver="gels")[0]), (2, 12, 5), (2, 12, 3)),
    "fitted vector": (in_place(lambda *x: linalg.lstsq(*x, driver="gels")[0]), (12, 5), (12,)),
    "svd": (in_place(lambda a: linalg.svd(a + 1j).U), (2, 9, 7)),
    "svdvals": (in_place(linalg.svdvals), (7, 9)),
}


def outputs(name, device):
    function, *shapes = CALLS[name]
    torch.manual_seed(0)
    inputs = randn(device, *shapes, grad=True)
    with taking_all(device):
        result = function(*inputs)
        gradients = (
            torch.autograd.grad(result, inputs, torch.randn_like(result))
            if result.requires_grad
            else ()
        )
    return [result, *gradients, torch.rand(1, device=device)]


def found(counts):
    return {record.pop("op"): SimpleNamespace(**record) for record in counts._verifier.records()}


@on_each_device
@pytest.mark.parametrize("most_entries", [1 << 24, 30], ids=["whole", "in parts"])
@pytest.mark.parametrize("name", CALLS)
def test_each_op_is_checked_and_nothing_changes(device, name, most_entries, monkeypatch):
    monkeypatch.setattr(real_calls, "_MOST_ENTRIES", most_entries)
    with enable() as plain:
        expected = outputs(name, device)
    with enable(verify=True) as counts:
        results = outputs(name, device)
    assert all(map(torch.equal, results, expected)) and counts._counts() == plain._counts()
    taken = {op: calls for (op, reason), calls in counts._counts().items() if not reason}
    if name == "grouped queries":
        taken["scaled_dot_product_attention_backward"] = 1
    assert {op: x.checked for op, x in found(counts).items()} == taken, counts.report()
    for op, x in found(counts).items():
        assert x.breaches == 0 and x.error < 2e-6, counts.report()
        assert x.torch_error < (1e-5 if op == "svd" else 2e-6)  # cuSOLVER's Jacobi stops early
        assert re.search(
            f"\n{op} +{x.checked} +{x.error:.1e} +{x.torch_error:.1e} +ok", counts.report()
        )


@pytest.mark.filterwarnings("ignore:a breach")
@on_each_device
@pytest.mark.parametrize("factor", [1.001, math.nan])
@pytest.mark.parametrize("name", CALLS)
def test_each_check_can_fail(device, name, factor, monkeypatch):
    def spoiled(line, op, arguments, results, rng):
        results = [
            x * factor if torch.is_tensor(x) and x.dtype in (torch.float, torch.cfloat) else x
            for x in results
        ]
        return real_calls.RealCall(line, op, arguments, results, rng)

    monkeypatch.setattr(verify, "RealCall", spoiled)
    with enable(verify=True) as counts:
        outputs(name, device)
    assert found(counts) and all(x.breaches == x.checked > 0 for x in found(counts).values())


def faulty(launch):
    products.multiply(launch)
    p = launch.problem
    memory.matrices_at(p.d, p.batch, p.m, p.n)[-1, -1, -1] += 1e-3


def test_a_faulty_kernel_is_caught_at_the_users_line_or_in_its_node():
    layer, x = torch.nn.Linear(9, 7), torch.randn(6, 9)
    with (
        StandIn(kernels={"product": faulty}),
        enable(verify=True) as counts,
        pytest.warns(RuntimeWarning) as said,
    ):
        layer(x).sum().backward()
    forward, backward = re.findall("BREACH: (.*): its worst error is", counts.report())
    shapes, _, number = forward.rpartition(":")
    assert shapes == f"addmm of self (7,), mat1 (6, 9), mat2 (9, 7) at {__file__}"
    assert "layer(x)" in linecache.getline(__file__, int(number))
    assert backward == "mm of self (7, 6), mat2 (6, 9) in AddmmBackward0"
    assert forward in str(said[0].message) and backward in str(said[1].message)


@pytest.mark.filterwarnings("error:a breach")
def test_a_filter_can_make_a_breach_stop_the_program():
    with StandIn(kernels={"product": faulty}), enable(verify=True), pytest.raises(RuntimeWarning):
        torch.ones(2, 2) @ torch.ones(2, 2)


def test_what_float32_itself_cannot_do_is_no_breach():
    class Exact:
        worst = staticmethod(lambda outputs: outputs["result"])
        normwise_errors = staticmethod(lambda outputs: {"result": outputs["result"] * 1e-5})

    verdicts = [real_calls._figures(Exact, {"result": 3}, {"result": x}).is_breach for x in (2, 1)]
    assert verdicts == [False, True]


@on_each_device
def test_the_programs_own_nan_and_failed_factors_are_no_breach(device):
    x = torch.randn(12, 12, device=device)
    x[1, 2], x[3, 4] = math.nan, math.inf
    with taking_all(device), enable(verify=True) as counts:
        x @ x, x[:0] @ x, x[:, :0] @ x[:0]
        linalg.cholesky_ex(-torch.eye(12, device=device))
        linalg.solve_triangular(torch.zeros_like(x), torch.ones_like(x), upper=True)
    assert found(counts)["mm"].checked == 2 and "BREACH" not in counts.report()
    assert "cholesky: 1 not checked because the matrix is not positive" in counts.report()


def test_a_backward_pass_over_some_of_the_keys_is_no_breach():
    q, k, v = (x.transpose(1, 2) for x in randn("cpu", *HEADS))
    aten, lengths = torch.ops.aten, (None, None, 24, 8)
    with StandIn(), enable(verify=True) as counts:
        out, sums, *seeds = aten._efficient_attention_forward(q, k, v, *[None] * 5, 0, 0, True)[:4]
        aten._efficient_attention_backward(
            q, q, k[:, :8], v[:, :8], None, out, *lengths, sums, 0, *seeds, 0, False
        )
    assert counts.report().endswith("as in ring attention")


def test_a_check_sets_none_of_torchs_flags(monkeypatch):
    monkeypatch.setattr(references, "sdpa_kernel", None)
    torch.backends.cuda.matmul.fp32_precision = (
        "none"  # its default, which follows the general flag
    )
    with torch.backends.flags(fp32_precision="ieee"), enable(verify=True) as counts:
        outputs("causal", "cpu")
    assert all(x.checked for x in found(counts).values())
    assert torch.backends.cuda.matmul.fp32_precision == "none"


AROUND = {
    "checkpoint": lambda f, x: checkpoint(f, x, use_reentrant=False).sum().backward(),
    "inference": lambda f, x: torch.inference_mode()(f)(x),
    "func": lambda f, x: torch.func.grad(lambda y: f(y).sum())(x),
}


@on_each_device
@pytest.mark.parametrize("name", AROUND)
def test_it_checks_inside_torchs_modes(device, name):
    def function(x):
        y = F.conv1d(x[0], x[1, :, :8, :3].transpose(1, 2).repeat(1, 8, 1))
        return fused_op(x, x, x).sum() + y.sum()

    with taking_all(device), enable(verify=True) as counts:
        AROUND[name](function, torch.randn(HEADS[0], device=device, requires_grad=True))
    assert len(found(counts)) >= 2, counts.report()
    assert all(x.checked and not x.unchecked and not x.breaches for x in found(counts).values())


def test_it_holds_in_inner_blocks_and_ends_with_its_own():
    x = torch.ones(2, 2)
    with StandIn():
        with enable(verify=True) as counts, enable("ieee"):
            x @ x
        with enable():
            x @ x
        counts(torch.mm)(x, x)
        statement = enable(verify=True)
        x @ x
        enable()
        x @ x
        disable()
    assert (found(counts)["mm"].checked, found(statement)["mm"].checked) == (2, 1)
    assert pickle.loads(pickle.dumps(counts)).report() == counts.report()


@pytest.mark.parametrize("ranks", [1, 8])
def test_checks_keep_to_their_share_of_the_time_and_reach_every_shape(monkeypatch, ranks):
    clock, checked = SimpleNamespace(now=0.0), []

    class TenMilliseconds:
        def __init__(self, line, op, arguments, *_):
            self.began, self.shape = clock.now, arguments["self"].shape

        def figures(self):
            clock.now += 0.01
            checked.append(self.shape)
            return [real_calls.Figures(0, 0, 0, False)]

    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    monkeypatch.setattr(verify, "_ALLOWANCE", 0.1)
    monkeypatch.setattr(verify, "RealCall", TenMilliseconds)
    monkeypatch.setattr(verify, "time", SimpleNamespace(monotonic=lambda: clock.now))
    verifier, due = verify.Verifier(), {"mm": 0, "bmm": 0}
    step = [{"self": torch.empty(size)} for size in range(10)]
    for _ in range(1000):
        clock.now += 0.5  # the host waits for the GPU once in each step
        for arguments, line in itertools.product(step, due):
            if clock.now >= due[line]:
                due[line] = verifier.check(line, "", arguments, [], "", 0) + clock.now
    assert 0.005 < (clock.now / 500 - 1) * ranks < 0.025
    assert len(set(checked[-100:])) == len(step)


def test_the_binding_keeps_to_the_pause(monkeypatch):
    asked = []
    monkeypatch.setattr(verify.Verifier, "check", lambda _, line, *call: asked.append(line) or 1000)
    x = torch.ones(2, 2)
    with StandIn(), enable(verify=True):
        x @ x, x @ x, x @ x[0]
    assert asked == ["mm", "mv"]


@pytest.mark.parametrize(
    ("name", "replacement", "reason"),
    [
        ("_room", lambda device: 0, "the GPU is too full"),
        ("Reference", Mock(side_effect=torch.OutOfMemoryError), "the GPU is too full"),
        ("Reference", Mock(side_effect=ValueError("odd")), "the check raised ValueError: odd"),
    ],
)
def test_a_check_that_cannot_run_is_reported(monkeypatch, name, replacement, reason):
    monkeypatch.setattr(real_calls, name, replacement)
    with StandIn(), enable(verify=True) as counts:
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert counts.report().endswith(f"mm: 1 not checked because {reason}")


@pytest.mark.gpu
def test_a_capture_is_not_checked():
    c, a = randn("cuda", (256, 256), (256, 256))
    with enable("ieee"):
        expected = torch.addmm(c, a, a)
    graph = torch.cuda.CUDAGraph()
    with enable("ieee", verify=True) as counts, torch.cuda.graph(graph):
        c.addmm_(a, a)
    graph.replay()
    assert counts.taken == 1 and not found(counts) and torch.equal(c, expected)


@pytest.mark.gpu
def test_a_check_follows_the_calls_stream():
    with torch.cuda.stream(torch.cuda.Stream()), enable("ieee", verify=True) as counts:
        torch.cuda._sleep(10**8)
        x = torch.randn(512, 512, device="cuda")
        x @ x
    assert 0 < found(counts)["mm"].error < 1e-6


@pytest.mark.gpu
@pytest.mark.usefixtures("gpu_memory")
@pytest.mark.parametrize(("spare", "is_checked"), [(600 << 20, 1), (100 << 20, 0)])
def test_a_full_gpu_gets_a_smaller_check_or_none(spare, is_checked):
    a, b, out = randn("cuda", *[(4096, 4096)] * 3)
    torch.cuda.empty_cache()
    limit = (torch.cuda.memory_allocated() + spare) / torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(limit)
    try:
        with enable("ieee", verify=True) as counts:
            _, peak = with_peak_bytes(lambda: torch.mm(a, b, out=out))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert found(counts)["mm"].checked == is_checked and peak < 100 << 20
    assert ("the GPU is too full" in counts.report()) != is_checked
