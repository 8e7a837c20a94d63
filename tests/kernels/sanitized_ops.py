"""What sanitize.py runs besides plain products."""

import contextlib
import itertools
from functools import partial

import torch

import torch_sgemm
from tests.attention.packed import BOTTOM_RIGHT, Packed
from tests.kernels.cases import Case
from tests.kernels.machines import with_fewer_sms
from tests.support.backend import adjusted
from tests.support.routes import deterministic
from torch_sgemm._extension import _C
from torch_sgemm._tools import convolution, plans
from torch_sgemm._tools import plans as planner
from torch_sgemm._tools.attention import Case as AttentionCase
from torch_sgemm._tools.attention import Contract
from torch_sgemm._tools.linalg import decompositions
from torch_sgemm._tools.linalg.contract import positive_definite
from torch_sgemm._tools.products.accuracy import Reference


def run_grams(gpu):
    """One block, so that its epilogue warps store mirror images too."""
    for family in ("normal", "many_dwarfed"):
        a = Case(260, 260, 40, family=family).values("cpu")[0][0]
        x, d = a.cuda(), torch.empty(260, 260, device="cuda")
        problem = planner.problem(x, x.T, d)
        plan = max(planner.candidates(problem, "fp16x3"), key=lambda p: p.variant.tile[0])
        planner.run(problem, plan, device=with_fewer_sms(gpu.facts, 1))
        assert Reference(a, a.T).worst(d.cpu()) <= 1


def run_few_blocks(gpu):
    """Blocks that stay with one tile of B, and a last wave whose slices share the split B."""
    facts = with_fewer_sms(gpu.facts, 4)
    for case in (Case(17 * 128, 132, 100), Case(520, 100, 2100, family="dwarfed_in_b")):
        a, b = (x[0] for x in case.values("cpu")[:2])
        # initcheck does not see what bulk copies write.
        x, y, d = a.cuda(), b.cuda(), torch.full((case.m, case.n), torch.nan).cuda()
        problem = planner.problem(x, y, d)
        plans = planner.candidates(problem, "fp16x3", facts)
        plan = max(plans, key=lambda p: (p.rest is not None, p.variant.tile[2], not p.transposed))
        planner.run(problem, plan, device=facts)
        assert Reference(a, b).worst(d.cpu()) <= 1


def run_real_forms():
    """Complex products, by blocks and by four products, and distances."""
    a, b = (torch.randn(3, 37, 41, dtype=torch.complex64) for _ in range(2))
    x, y = torch.randn(2, 45, 13), torch.randn(2, 31, 13)
    calls = [(lambda u, v: u @ v.mH, a, b), (lambda u, v: u.mH @ v, a, b), (torch.cdist, x, y)]
    for call, u, v in calls:
        with adjusted(take=True), torch_sgemm.enable():
            result = call(u.cuda(), v.cuda()).cpu()
        torch.testing.assert_close(result, call(u, v), atol=1e-4, rtol=0)


def run_exact_products(gpu):
    """Selections on either side, among rows and columns of wide integers."""
    for kernel, k in itertools.product(sorted({"tf32x3", "fp16x3"} & {*gpu.kernels()}), (45, 300)):
        a, b = torch.randint(-9, 9, (150, k)).float(), torch.randint(9999, (k, 141)).float()
        a[-40:], b[:, -40:] = torch.eye(k)[-40:], torch.eye(k)[:, -40:]
        result = getattr(torch.ops.sgemm, kernel)(a.cuda(), b.cuda())
        assert torch.equal(result.cpu().double(), a.double() @ b.double())


def run_groups(gpu):
    ends = torch.tensor([5, 5, 140, 100, 999], dtype=torch.int32).cuda()
    groups = [slice(0, 5), slice(0), slice(5, 140), slice(0), slice(140, 150)]
    a, weights, g = torch.randn(150, 36), torch.randn(5, 36, 20), torch.randn(150, 20)
    by_rows = torch.cat([a[rows] @ weight for rows, weight in zip(groups, weights, strict=True)])
    by_depth = torch.stack([a[k].T @ g[k] for k in groups])
    for x, y, expected in [(a.cuda(), weights.cuda(), by_rows), (a.cuda().T, g.cuda(), by_depth)]:
        d = torch.empty(expected.shape, device="cuda")
        problem = planner.problem(x, y, d.expand(5, -1, -1)), d.dim() == 2
        for plan in _C.group_candidates(*problem, gpu.facts, _C.WORKSPACE_CAP):
            workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device="cuda")
            _C.execute_groups(*problem, ends.data_ptr(), plan, gpu.facts, 0, workspace.data_ptr())
            torch.testing.assert_close(d.cpu(), expected, atol=1e-4, rtol=0)


def run_attention(size):
    def on_gpu(*tensors, attn_mask, **options):
        mask = None if attn_mask is None else attn_mask.cuda()
        tensors = (x.cuda() for x in tensors)
        return torch_sgemm.scaled_dot_product_attention(*tensors, mask, **options).cpu()

    case = AttentionCase(200, 135, size - 3, size, heads=2, key_heads=1, mask="causal")
    small = case.but(queries=70, keys=66, heads=4, mask="shared_bias")
    plain = case.but(heads=1, mask="window", family="units_in_q_and_k")
    repaired, short = (
        small.but(family="faint_channels"),
        AttentionCase(21, 35, size - 3, mask="bias"),
    )
    few = case.but(queries=2, mask="boolean", backward=False)
    others = [small.but(family=family) for family in ("pooled_gradient", "large_offsets")]
    for each in (case, small, plain, repaired, short, few, *others):
        inputs = each.inputs()
        assert Contract(inputs).failures(inputs.run(on_gpu)) == {}, each
    assert small.inputs().but(dropout_p=0.5).run(on_gpu)["dQ"].isfinite().all()

    lengths, case = [(0, 3), (200, 70), (5, 0), (9, 130)], case.but(size=size, mask="none")
    packed = Packed.of(lengths, case, BOTTOM_RIGHT)
    with adjusted(take=True), torch_sgemm.enable():
        outputs = packed.run(lambda *x, **_: packed.fused_op(*(y.cuda() for y in x)).cpu())
    packed.check(outputs)


# Under 64 channels and over, on either side. An unstrided 1 x 1 filter is a product.
CONVOLUTIONS = [
    convolution.Case(2, 72, 136, (9, 10)),
    convolution.Case(2, 24, 40, (9, 10), stride=2, groups=2),
    convolution.Case(2, 72, 24, (9, 10), filter=1, padding=0),
    convolution.Case(2, 24, 72, (9, 10), filter=1, padding=0, stride=2),
    convolution.Case(2, 40, 24, (2, 3, 4), stride=2, transposed=True, output_padding=1),
    convolution.Case(1, 540, 540, (5,), groups=270),  # each block takes tile after tile
    convolution.Case(2, 17, 17, (9, 10), filter=7, padding=3, groups=17),  # depthwise
]


def run_convolutions(case):
    """The result and both gradients: without repairs, with a few, and with whole tiles."""

    def on_gpu(*tensors, **options):
        function = getattr(torch_sgemm, case.function_name)
        return function(*(x.cuda() for x in tensors), **options).cpu()

    for layout, family in [
        ("contiguous", "normal"),
        ("channels_last", "few_dwarfed"),
        ("contiguous", "many_dwarfed"),
        ("contiguous", "uneven_pixels"),
        ("channels_last", "one_nan_pixel"),
    ]:
        inputs = case.but(layout=layout, family=family).inputs()
        with adjusted(take_depthwise=True):
            outputs = inputs.run(on_gpu)
        assert convolution.Contract(inputs).failures(outputs) == {}, inputs.geometry


def run_solvers(order):
    a, b = positive_definite("covariance", order, (2,)), torch.randn(2, order, 37)
    for upper in (False, True):
        with adjusted(take=True):
            factor = torch_sgemm.linalg.cholesky_ex(a.cuda(), upper=upper).L
            x = torch_sgemm.linalg.solve_triangular(factor, b.cuda(), upper=upper)
        exact = torch.linalg.cholesky(a.double(), upper=upper)
        torch.testing.assert_close((exact @ x.cpu().double()).float(), b, rtol=0, atol=1e-4)


# A panel takes one block, then a cluster, and then a whole grid as its rows grow.
DECOMPOSITIONS = [
    *(
        decompositions.Case(solver, *sizes)
        for solver in ("lu_factor", "qr")
        for sizes in [(21, 19, 5), (150, 170, 2), (1500, 37), (17000, 35)]
    ),
    decompositions.Case("solve", 70, 9, 2),
    decompositions.Case("lu_solve", 70, 9, 2, adjoint=True),
    decompositions.Case("lu_solve", 260, 26000),  # large enough for swaps of whole columns
    decompositions.Case("lstsq", 150, 40),
]


def run_decomposition(case):
    for family in ("normal", "zero_columns") if case.solver in ("lu_factor", "qr") else ("normal",):
        inputs = case.but(family=family).inputs()
        # initcheck counts all 16 bytes of a shorter cp.async, and so the padding of QR's scratch.
        filling = deterministic() if case.solver in ("qr", "lstsq") else contextlib.nullcontext()
        with filling, adjusted(take=True), torch_sgemm.enable() as counts:
            outputs = {name: x.cpu() for name, x in inputs.map(torch.Tensor.cuda).run().items()}
        assert not any(why for _, why in counts._counts()), counts.report()
        assert decompositions.Contract(inputs).worst(outputs) < 4, case  # of the CPU's errors


def other_ops(gpu):
    """Pairs of a name and a function."""
    ops = [("groups", partial(run_groups, gpu)), ("real_forms", run_real_forms)]
    obstacles = plans.obstacles(gpu.facts)
    if not obstacles["solvers"]:
        ops += [("solvers", partial(run_solvers, order)) for order in (33, 300)]
        ops += [("decompositions", partial(run_decomposition, case)) for case in DECOMPOSITIONS]
    if "fp16x3" in gpu.kernels():
        ops += [("grams", partial(run_grams, gpu)), ("exact", partial(run_exact_products, gpu))]
        ops += [("few_blocks", partial(run_few_blocks, gpu))]
    if not obstacles["attention"]:
        ops += [("attention", partial(run_attention, size)) for size in (32, 64, 128, 256)]
    if not obstacles["convolutions"]:
        ops += [("convolutions", partial(run_convolutions, case)) for case in CONVOLUTIONS]
    return ops
