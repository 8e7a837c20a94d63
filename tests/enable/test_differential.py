"""A program cannot tell whether enable() is on, but by its time and its last bits.

Each small seeded program runs without it, with it, and with the switch thrown between forward and
backward. On the CPU, a stand-in computes the launches, and attention is not fused.
"""

import contextlib
import functools
import itertools
import re
import traceback
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend
from torch.utils.checkpoint import checkpoint

from tests.attention.routes import without_flash
from tests.convolution.routes import CONVOLUTION, cudnn_tf32
from tests.support.backend import StandIn, adjusted
from tests.support.gpu_room import skip_unless_it_runs
from tests.support.routes import CUDA, enabled_if
from tests.support.tensors import channels_last

pytestmark = pytest.mark.usefixtures("switch", "fresh_compiler", "plain_cpu_convolutions")
sdpa = F.scaled_dot_product_attention
linalg = torch.linalg
ATTENTION = "scaled_dot_product_attention"
BACKWARD = f"{ATTENTION}_backward"
DECOMPOSITIONS = "lu_|qr|lstsq|svd"
HEADS = (2, 4, 1024, 64)  # on the CPU, fewer tokens


def program(ops, function, *shapes, dtype=torch.float32):
    """`ops` are the lines of report() that it must reach."""
    ops = {ops} if isinstance(ops, str) else set(ops)
    return SimpleNamespace(ops=ops, function=function, shapes=shapes, dtype=dtype)


def definite(x):
    return x @ x.mT / x.shape[-1] + torch.eye(x.shape[-2], device=x.device)


def triangle(x):
    return x.tril() / x.shape[-1] + torch.eye(x.shape[-1], device=x.device)


def shuffled(x):
    """Well conditioned, and with pivots that are far from tied."""
    return (x / x.shape[-2] + torch.eye(*x.shape[-2:], device=x.device)).roll(7, -2)


def spoilt(x, value=torch.nan):
    """With one bad entry."""
    return (
        x.flatten()
        .index_fill(0, torch.full([1], x.numel() // 3, device=x.device), value)
        .view(x.shape)
    )


def solve_after_a_failure(x, b):
    a = definite(x) - 9 * torch.diag(torch.arange(len(x), device=x.device) == len(x) // 2)
    return torch.cholesky_solve(b, linalg.cholesky_ex(a)[0]).detach() + b


def in_groups(a, b):
    return F.grouped_mm(a, b, offs=(torch.arange(3, device=a.device) * 32 + 16).int())


def pattern(x):
    """A boolean mask, whose second row hides every key."""
    places = torch.arange(x.shape[2], device=x.device)
    return ((places + 2 * places[:, None]) % 5 > 0) & (places[:, None] != 1)


def transposed(x):
    return x.transpose(1, 2).contiguous().transpose(1, 2)


PROGRAMS = {
    "mm": program("mm", lambda a, b: F.dropout(a, 0.3) @ b.T, (70, 40), (50, 40)),
    "gram": program("mm", lambda a: a.T @ a, (70, 40)),
    "linear": program("addmm", F.linear, (3, 20, 40), (50, 40), (50,)),
    "bmm": program("bmm", lambda a, b: a.mT @ b, (3, 40, 20), (3, 40, 30)),
    "baddbmm": program(
        "baddbmm", functools.partial(torch.baddbmm, beta=2), (30,), (3, 20, 40), (3, 40, 30)
    ),
    "in place": program(
        "addmm", lambda c, a, b: (c.T * 1).addmm_(a, b), (30, 20), (20, 9), (9, 30)
    ),
    "mv": program("mv", torch.mv, (70, 40), (40,)),
    "addmv": program("addmv", torch.addmv, (70,), (70, 40), (40,)),
    "activation": program(  # which has no derivative
        "_addmm_activation",
        lambda *x: torch._addmm_activation(*map(torch.detach, x)) + x[0],
        (50,),
        (20, 40),
        (40, 50),
    ),
    "cdist": program("cdist", torch.cdist, (2, 70, 40), (50, 40)),
    "complex": program("mm", lambda a, b: a @ b.mH, (700, 900), (800, 900), dtype=torch.complex64),
    "nan in a product": program(
        "mm", lambda a, b: spoilt(a) @ spoilt(b, torch.inf), (70, 40), (40, 50)
    ),
    "bad product": program([], torch.mm, (70, 40), (41, 50)),
    "groups": program("grouped_mm", in_groups, (80, 32), (3, 32, 48)),
    "conv1d": program(
        CONVOLUTION, functools.partial(F.conv1d, padding=2, dilation=2), (2, 8, 30), (6, 8, 3), (6,)
    ),
    "channels last": program(
        CONVOLUTION,
        lambda x, w: F.conv2d(channels_last(x), w, stride=2),
        (2, 8, 9, 9),
        (6, 8, 3, 3),
    ),
    "transposed": program(
        CONVOLUTION,
        functools.partial(F.conv_transpose3d, stride=2, groups=2),
        (2, 8, 3, 4, 3),
        (8, 3, 2, 3, 2),
    ),
    "nan in an image": program(
        CONVOLUTION, lambda x, w: F.conv1d(spoilt(x), w), (2, 8, 30), (6, 8, 3)
    ),
    "bad convolution": program([], F.conv1d, (2, 8, 30), (6, 7, 3)),
    "cholesky": program(
        "cholesky", lambda x: linalg.cholesky(definite(x), upper=True), (2, 40, 40)
    ),
    "not definite": program(
        "cholesky", lambda x: linalg.cholesky(-definite(x)).diagonal(), (40, 40)
    ),
    "failed factor": program(
        ["cholesky", "cholesky_solve"], solve_after_a_failure, (512, 512), (512, 3)
    ),
    "solve": program(
        "solve_triangular",
        lambda a, b: linalg.solve_triangular(triangle(a), b, upper=False),
        (40, 40),
        (2, 40, 5),
    ),
    "cholesky_solve": program(
        "cholesky_solve", lambda a, b: torch.cholesky_solve(b, triangle(a)), (40, 40), (40, 5)
    ),
    "cholesky_inverse": program(
        "cholesky_inverse", lambda a: torch.cholesky_inverse(triangle(a)), (40, 40)
    ),
    "lu_factor": program("lu_factor", lambda a: linalg.lu_factor(shuffled(a)).LU, (2, 40, 30)),
    "general solve": program(
        ["lu_factor", "lu_solve"],
        lambda a, b: linalg.solve(shuffled(a), b, left=False),
        (40, 40),
        (2, 5, 40),
    ),
    "inv": program(["lu_factor", "lu_solve"], lambda a: linalg.inv(shuffled(a)), (2, 40, 40)),
    "bad inv": program("lu_factor", lambda a: linalg.inv(a.triu(1)), (40, 40)),
    "slogdet": program(
        ["lu_factor", "lu_solve"], lambda a: torch.mul(*linalg.slogdet(shuffled(a))), (2, 40, 40)
    ),
    "qr": program("qr", lambda a: linalg.qr(a).Q, (2, 70, 20)),
    "wide qr": program("qr", lambda a: linalg.qr(definite(a)[:30]).R, (40, 40)),
    "geqrf": program("geqrf", lambda a: torch.geqrf(a.detach())[0] + a, (70, 40)),  # no derivative
    "lstsq": program(
        "lstsq", lambda a, b: linalg.lstsq(a, b, driver="gels").solution, (90, 20), (90, 3)
    ),
    "pinv": program("svd", linalg.pinv, (2, 50, 8)),
    "nuclear norm": program("svd", lambda a: linalg.matrix_norm(a, "nuc"), (10, 40)),
    "attention": program([ATTENTION, BACKWARD], lambda *x: sdpa(*map(transposed, x)), *[HEADS] * 3),
    "dropout": program(
        [ATTENTION, BACKWARD], functools.partial(sdpa, dropout_p=0.1, is_causal=True), *[HEADS] * 3
    ),
    "mask": program(
        [ATTENTION, BACKWARD], lambda q, k, v: sdpa(q, k, v, pattern(q), 0.2), *[HEADS] * 3
    ),
    "bias": program([ATTENTION, BACKWARD], sdpa, *[HEADS] * 3, (4, 1024, 1024)),
    "nan in a query": program(
        [ATTENTION, BACKWARD], lambda q, k, v: sdpa(spoilt(q), k, v), *[HEADS] * 3
    ),
    "unfused": program("bmm", functools.partial(sdpa, dropout_p=0.1), *[HEADS[1:]] * 3),
    "grouped queries": program(
        [ATTENTION, BACKWARD],
        functools.partial(sdpa, enable_gqa=True),
        HEADS,
        *[(2, 2, 1024, 64)] * 2,
    ),
    "grouped dropout": program(
        [ATTENTION, BACKWARD],
        functools.partial(sdpa, dropout_p=0.1, enable_gqa=True),
        HEADS,
        *[(2, 2, 1024, 64)] * 2,
    ),
    "bad attention": program([], sdpa, HEADS, HEADS, (2, 3, 1024, 64)),
}


def compiled(function):
    return torch.compile(lambda *inputs: function(*inputs), backend="aot_eager")


def checkpointed(reentrant):
    return lambda function: functools.partial(checkpoint, function, use_reentrant=reentrant)


WAYS = {
    "eager": lambda function: function,
    "compiled": compiled,
    "checkpoint": checkpointed(False),
    "reentrant": checkpointed(True),
    "compiled in a checkpoint": lambda function: checkpointed(False)(compiled(function)),
    "compiled in a reentrant": lambda function: checkpointed(True)(compiled(function)),
}


def graph_of(node):
    return node and (node.name(), [graph_of(earlier) for earlier, _ in node.next_functions])


def observe(function, inputs, switches):
    """Returns the tensors, all else that the program can see, and the ops that were taken."""
    leaves = [x.clone().requires_grad_() for x in inputs]
    tensors, seen, taken = [], {}, set()

    @contextlib.contextmanager
    def phase(is_on):
        with enabled_if(is_on) as counts:
            try:
                yield
            finally:
                taken.update(op for op, why in (counts._counts() if is_on else ()) if not why)

    torch.manual_seed(1)
    try:
        with phase(switches[0]):
            result = function(*leaves)
        tensors.append(result.detach())
        seen["graph"] = graph_of(result.grad_fn)
        with phase(switches[1]):
            result.backward(torch.randn(result.shape, dtype=result.dtype, device=result.device))
        tensors += [x.grad for x in leaves if x.grad is not None]
    except RuntimeError as error:
        seen["error"] = type(error), str(error).splitlines()[0]
        # Or a checkpoint's hooks stay on, in torch 2.11.
        traceback.clear_frames(error.__traceback__)
    seen["layouts"] = [(x.shape, x.stride(), x.dtype) for x in tensors]
    seen["next random numbers"] = torch.rand(4, device=inputs[0].device).tolist()
    return tensors, seen, taken


def assert_alike(ours, torchs):
    scale = float(torchs.abs().nan_to_num(0, 0).max())
    torch.testing.assert_close(ours, torchs, rtol=0, atol=2e-5 * scale, equal_nan=True)


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    """On which even small calls are taken."""
    torch.manual_seed(0)
    if request.param == "cuda":
        with adjusted(take=True), cudnn_tf32(False):
            yield "cuda"
    else:
        with StandIn(), without_flash(), cudnn_tf32(False):
            yield "cpu"


# What the lines of report() match, for the ops that some GPUs do not run.
LINES = {
    "attention": ATTENTION,
    "convolutions": "convolution",
    "grouped": "grouped_mm",
    "solvers": f"cholesky|solve|{DECOMPOSITIONS}",
}


def ops_to_take(name, way, inputs):
    """What torch runs unfused has our products inside, but for the rule's one exception."""
    ops = PROGRAMS[name].ops
    if ATTENTION not in ops:
        return ops
    is_grouped = name.startswith("grouped")
    if torch._fused_sdp_choice(*inputs[:3], enable_gqa=is_grouped) != SDPBackend.MATH.value:
        return ops
    return {ATTENTION if name == "grouped queries" and way in ("eager", "reentrant") else "bmm"}


def ways_of(name):
    """The decompositions share one route, so three of them stand for all in the slow ways."""
    is_decomposition = re.search(DECOMPOSITIONS, " ".join(PROGRAMS[name].ops))
    return ["eager"] if is_decomposition and name not in ("general solve", "qr", "pinv") else WAYS


@pytest.mark.parametrize(("name", "way"), [(x, way) for x in PROGRAMS for way in ways_of(x)])
def test_only_the_last_bits_differ(device, name, way):
    # torch 2.11's compiler drops the check of `info`.
    shows_failure = name == "failed factor" or (name == "not definite" and "compiled" in way)
    if shows_failure and device == "cpu":
        pytest.skip("LAPACK leaves a finite factor, where cuSOLVER leaves NaN")
    program = PROGRAMS[name]
    if device == "cuda":
        skip_unless_it_runs(*(op for op, x in LINES.items() if re.search(x, " ".join(program.ops))))
    shapes = [[n if device == "cuda" or n < 512 else n // 64 for n in x] for x in program.shapes]
    inputs = [torch.randn(shape, dtype=program.dtype, device=device) for shape in shapes]
    function = WAYS[way](program.function)
    (expected, torchs, _), *others = (
        observe(function, inputs, switches)
        for switches in itertools.product([False, True], repeat=2)
    )
    for tensors, seen, _ in others:
        if name == "grouped queries" and "SgemmAttentionBackward" in str(seen["graph"]):
            assert way == "eager"  # the rule's one exception
            seen["graph"] = torchs["graph"]
        assert seen == torchs
        for pair in zip(tensors, expected, strict=True):
            assert_alike(*pair)
    if name.startswith("bad ") or (name, way) == ("not definite", "eager"):
        assert "error" in torchs
    elif name == "groups" and "compiled" in way and "error" in torchs:
        pytest.skip("this torch traces grouped_mm only in bfloat16")
    elif name != "not definite":  # whose check a compiler may drop
        assert "error" not in torchs
    assert ops_to_take(name, way, inputs) <= others[-1][2]
