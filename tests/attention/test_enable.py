"""enable() puts our kernels behind torch's two innermost fused ops.

test_differential.py shows that a program cannot tell. test_grouped_queries.py has the exception.
"""

import contextlib
import copy
import functools
import itertools
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from tests.attention.routes import (
    ADA,
    TURING,
    exact,
    fused_op,
    on_attention_routes,
    on_gpu,
    outcomes,
    reference,
    worth_taking,
)
from tests.support.backend import StandIn, adjusted, skip
from tests.support.routes import (
    assert_torchs_own_errors,
    enabled_if,
    launches_nothing,
    needs_kernels,
    within,
)
from tests.support.tensors import assert_near, randn, with_gradients
from torch_sgemm import enable
from torch_sgemm._tools.ops import OPS
from torch_sgemm._tools.products.accuracy import torch_precision

pytestmark = pytest.mark.usefixtures("switch")
each = pytest.mark.parametrize
sdpa = F.scaled_dot_product_attention
aten = torch.ops.aten
PAIRINGS = list(itertools.product([False, True], repeat=2))


@on_attention_routes
@each("kv_heads", [4, 2])
@each("is_causal", [False, True])
def test_both_ops_are_taken_and_are_no_products(device, kv_heads, is_causal):
    """Newer torch gives them fewer heads of K."""
    q, k, v = worth_taking(device, kv_heads, longer=4)
    inputs = (q, k, v, *randn(device, (4, q.shape[2], q.shape[2]), grad=True))
    options = {"is_causal": is_causal, "scale": 0.2}
    with enable() as counts:
        results = with_gradients(fused_op, *inputs, **options)
    assert counts.report().splitlines() == [
        f"scaled_dot_product_attention{way}: 1 taken, 0 left to torch" for way in ("", "_backward")
    ]
    assert (counts.taken, counts.passed_on) == (0, 0)
    assert_near(results, with_gradients(reference, *map(exact, inputs), enable_gqa=True, **options))


@on_attention_routes
@each("keeps_log_sums", [False, True])
@each("kv_heads", [4, 2])
def test_the_outputs_lie_as_torchs_meta_functions_say(device, keeps_log_sums, kv_heads):
    def layouts(tensors):
        return [(x.shape, x.stride(), x.dtype) for x in tensors]

    q, k, v = (x.contiguous() for x in worth_taking(device, kv_heads, longer=4, grad=False))
    bias = q.new_zeros(q.shape[2]).expand(*q.shape[:3], -1)
    inner = [x.transpose(1, 2) for x in (q, k, v)]
    options = (None, None, None, None, 0.1, 0, keeps_log_sums)
    with enable() as counts:
        out, log_sums, seed, offset, *lengths = aten._efficient_attention_forward(
            *inner, bias, *options
        )
    meta = aten._efficient_attention_forward(*(x.to("meta") for x in (*inner, bias)), *options)
    assert layouts([out, log_sums, seed, offset]) == layouts(meta[:4]) and lengths == list(meta[4:])
    assert outcomes(counts) == {"": 1} and log_sums[..., q.shape[2] :].isposinf().all()
    if not keeps_log_sums or (kv_heads < 4 and torch.__version__ < "2.16"):
        return
    with enable():
        *grads, of_bias = aten._efficient_attention_backward(
            out, *inner, bias, out, None, None, *lengths, log_sums, 0.1, seed, offset, 0, True
        )
    result = out.transpose(1, 2)
    saved = (x.to("meta") for x in (result, q, k, v, bias, result, log_sums, seed, offset))
    meta = aten._scaled_dot_product_efficient_attention_backward(*saved, 0.1, [True] * 4)
    assert layouts([*(x.transpose(1, 2) for x in grads), of_bias]) == layouts(meta)


def with_lengths(q, k, v, dropout_p=0.0, **options):
    ends = torch.tensor([0, 3, q.shape[2]], dtype=torch.int32, device=q.device)
    inner = (x[:1].transpose(1, 2) for x in (q, k, v))
    lengths = ends, ends, q.shape[2], q.shape[2]
    return aten._efficient_attention_forward(*inner, None, *lengths, dropout_p, 0, **options)[0]


def with_shared_keys(q, k, v):
    return fused_op(
        q[:, :, : -31 if q.is_cuda else 1], *(x[:, :1].expand_as(x) for x in (k, v)), dropout_p=0.5
    )


LEFT_TO_TORCH = [
    ("the dtype is not float32", lambda *x: fused_op(*(one.half() for one in x))),
    ("TF32 is allowed", within(lambda: torch_precision("tf32"), fused_op)),
    ("only kernel='auto'", within(lambda: enable("ieee"), fused_op)),
    ("over 256", lambda q, k, v: fused_op(q, k, v[..., :1].repeat(1, 1, 1, 260))),
    ("have gaps", lambda *x: with_lengths(*x, seqlen_k=x[0].new_full([2], 2).int())),
    ("different masks", lambda *x: with_lengths(*x, dropout_p=0.5)),
    ("is shifted", lambda q, k, v: fused_op(q[:, :, 1:], k, v, is_causal=2)),
    ("slides", lambda *x: fused_op(*x, is_causal=True, window_size=3)),
    ("different masks", lambda q, k, v: fused_op(q[:, :, :1], k, v, dropout_p=0.5)),
    ("different masks", with_shared_keys),
]


def reason_of(call, *inputs):
    """On the CPU, torch has no kernel to pass it on to."""
    with enable() as counts, pytest.raises(NotImplementedError):
        call(*inputs)
    ((why, calls),) = outcomes(counts).items()
    assert calls == 1
    return why


@on_attention_routes
@pytest.mark.filterwarnings("ignore:.*while TF32 is allowed")
@each(("reason", "call"), LEFT_TO_TORCH, ids=[why for why, _ in LEFT_TO_TORCH])
@launches_nothing
def test_a_call_left_to_torch_has_its_reason(device, reason, call):
    inputs = worth_taking(device, grad=False)
    if device == "cpu":
        assert reason in reason_of(call, *inputs)
        return
    with torch.random.fork_rng(), enable() as counts:
        result = call(*inputs)
    assert reason in counts.report() and torch.equal(result, call(*inputs))


def test_dropout_over_2_to_the_32_weights_is_left_to_torch():
    x = torch.ones(8).expand(1, 2, 50_000, 8)
    assert "different masks" in StandIn().run(lambda: reason_of(fused_op, x, x, x, None, 0.1))


@needs_kernels
@pytest.mark.parametrize(
    ("gpu", "queries", "keys"), [(ADA, 70, 70), (TURING, 5, 6), (TURING, 1, 70)]
)
def test_an_older_gpu_takes_what_it_can_run(gpu, queries, keys):
    inputs = randn("cpu", *((2, 2, n, 8) for n in (queries, keys, keys)))
    with StandIn(gpu) as kernels, enable():
        assert_near(fused_op(*inputs), reference(*map(exact, inputs)))
    assert kernels.steps("forward")


def test_an_older_gpu_a_full_one_and_a_call_that_we_would_lose_are_left_to_torch():
    inputs = randn("cpu", (3, 4, 5, 8), (3, 2, 12, 8), (3, 2, 12, 4), (5, 12), grad=True)
    why = functools.partial(reason_of, fused_op, *inputs)
    assert "torch is faster" in StandIn(take=False).run(why)
    assert "need a newer GPU" in StandIn(TURING).run(why)
    assert "no memory" in StandIn(free_bytes=0).run(why)


@needs_kernels
@each(("queries", "keys", "size", "is_taken"), [(1024, 1024, 64, True), (22, 100, 136, False)])
@each("trains", [False, True])
def test_the_estimate_decides(queries, keys, size, is_taken, trains):
    shapes = [(30, 13, n, size) for n in (queries, keys, keys)]
    inputs = [torch.empty(shape, requires_grad=trains) for shape in shapes]
    gpu = StandIn(kernels={"attention": skip}, take=None)
    with gpu, enable() as counts, contextlib.suppress(NotImplementedError):
        fused_op(*inputs)
    assert outcomes(counts) == {"" if is_taken else "torch is faster at these sizes": 1}
    assert len(gpu.launches) == is_taken


@needs_kernels
@each(("batch", "keys"), [(1, 64), (1, 256), (1, 8192), (8, 1024), (64, 256)])
def test_decoding_with_the_widest_heads_is_taken(batch, keys):
    q, k = (torch.empty(256).expand(batch, 8, n, 256) for n in (1, keys))
    with StandIn(kernels={"attention": skip}, take=None), enable() as counts:
        fused_op(q, k, k)
    assert outcomes(counts) == {"": 1}


@on_gpu
def test_on_a_full_gpu_torch_draws_the_same_mask(device):
    inputs = randn(device, (1, 1, 4096, 64), *[(1, 1, 1 << 18, 64)] * 2)
    with torch.random.fork_rng():
        expected, state = sdpa(*inputs, dropout_p=0.5), torch.cuda.get_rng_state()
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + (44 << 20)
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        with enable() as counts:
            result = sdpa(*inputs, dropout_p=0.5)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "no memory" in counts.report() and torch.equal(result, expected)
    assert torch.equal(torch.cuda.get_rng_state(), state)


@on_attention_routes
@launches_nothing
def test_bad_input_gets_torchs_own_error(device):
    q, k, v = worth_taking(device)
    assert_torchs_own_errors(
        lambda: fused_op(q, k[..., 4:], v),
        lambda: fused_op(q, k[:1], v[:1]),
        lambda: fused_op(q, k[:, :3], v[:, :3]),
        lambda: fused_op(*(x[..., :5].contiguous() for x in (q, k, v))),
        lambda: fused_op(q, k, v, q.new_zeros(q.shape[2]).bool()),
        lambda: fused_op(q, k, v, is_causal=3),
    )


def masks(queries, keys, device):
    allowed = torch.rand(queries, keys, device=device) < 0.7
    allowed[3] = False
    return {
        "none": None,
        "causal": None,
        "boolean": allowed,
        "padding": torch.arange(keys, device=device)
        < torch.tensor([keys, 99], device=device).view(2, 1, 1, 1),
        "bias": torch.randn(8, queries, keys, device=device, requires_grad=True),
    }


def paired(forward, backward, q, k, v, mask, **options):
    """The result and the gradients, and then the generator's state."""
    torch.manual_seed(5)
    torch.rand(3, device=q.device)
    with enable("auto" if forward else "ieee") as counts:
        result = sdpa(q, k, v, mask, **options)
    assert ("" in outcomes(counts)) == forward
    with enable("auto" if backward else "ieee") as counts:
        wanting = [x for x in (q, k, v, mask) if x is not None and x.requires_grad]
        grads = torch.autograd.grad(result, wanting, torch.randn_like(result))
    assert ("" in outcomes(counts, "_backward")) == backward
    return [result, *grads], torch.cuda.get_rng_state()


@on_gpu
@each("mask", ["none", "causal", "boolean", "padding", "bias"])
@each("dropout_p", [0, 0.3])
@each(
    ("queries", "keys", "size"),
    [(1024, 1024, 64), (1001, 777, 40), (770, 1102, 128), (1030, 903, 256)],
)
def test_every_pairing_of_our_and_torchs_forward_and_backward(
    device, mask, dropout_p, queries, keys, size
):
    inputs = randn(device, *((2, 8, n, size) for n in (queries, keys, keys)), grad=True)
    inputs.append(masks(queries, keys, device)[mask])
    options = {"dropout_p": dropout_p, "is_causal": mask == "causal"}
    with adjusted(take=True):  # without wgmma, the widest heads would be left to torch
        (expected, state), *others = (paired(*pair, *inputs, **options) for pair in PAIRINGS)
    for results, its_state in others:
        assert_near(results, expected)
        assert [x.stride() for x in results] == [x.stride() for x in expected]
        assert torch.equal(its_state, state)


@on_gpu
def test_a_row_at_the_lowest_float_gets_the_right_gradient_or_torchs(device):
    """torch takes it for a row that is all masked."""
    inputs = worth_taking(device)
    mask = torch.zeros(1024, 1024, device=device)
    mask[::7] = torch.finfo(mask.dtype).min
    results = {pair: paired(*pair, *inputs, mask)[0] for pair in PAIRINGS}
    with sdpa_kernel(SDPBackend.MATH):
        torch.manual_seed(5)
        torch.rand(3, device=device)
        result = sdpa(*inputs, mask)
        right = [
            result,
            *torch.autograd.grad(result, inputs, torch.randn_like(results[True, True][0])),
        ]
    assert_near(results[True, True], right)
    assert_near(results[False, True][1:], right[1:])
    assert_near(results[True, False][1:], results[False, False][1:])


@on_gpu
@each("dropout_p", [1e-7, 0.1, 0.5, 0.999])
@each("keys", [253, 254, 255, 256])
def test_dropout_keeps_the_very_weights_that_torch_keeps(device, dropout_p, keys):
    q, k = (torch.zeros(3, 8, n, 256, device=device) for n in (2001, keys))
    v = torch.eye(keys, 256, device=device).expand_as(k)
    with torch.random.fork_rng(), adjusted(take=True), enable() as counts:
        ours = sdpa(q, k, v, dropout_p=dropout_p)
    assert outcomes(counts) == {"": 1}
    assert torch.equal(ours != 0, sdpa(q, k, v, dropout_p=dropout_p) != 0)


@on_gpu
def test_a_graph_replays_with_torchs_masks(device):
    inputs = worth_taking(device)

    def replays(forward, backward):
        def step():
            with enabled_if(forward):
                result = sdpa(*inputs, dropout_p=0.2) + sdpa(*inputs, dropout_p=0.4)
            with enabled_if(backward):
                return [result.detach(), *torch.autograd.grad(result.square().sum(), inputs)]

        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        with torch.cuda.graph(graph, stream=stream):
            outputs = step()
        torch.cuda.synchronize()
        torch.manual_seed(1)
        return [(graph.replay(), [x.clone() for x in outputs])[1] for _ in range(2)]

    expected, *others = (replays(*pair) for pair in PAIRINGS)
    assert not torch.equal(expected[0][0], expected[1][0])
    assert_near(others, [expected] * 3)


@on_gpu
@pytest.mark.filterwarnings("ignore:.*while TF32 is allowed")
@each("reentrant", [False, True])
def test_nothing_between_a_checkpoint_and_its_backward_pass_matters(device, reentrant):
    q, k, v = worth_taking(device)

    def gradient(is_on):
        torch.manual_seed(0)
        leaf = v.detach().requires_grad_()
        attend = functools.partial(sdpa, q.detach(), k.detach(), dropout_p=0.1)
        total = checkpoint(attend, leaf, use_reentrant=reentrant)
        total = total + checkpoint(
            enable()(attend) if is_on else attend, leaf, use_reentrant=reentrant
        )
        with torch.no_grad():
            attend(leaf)
        with enabled_if(is_on), torch_precision("tf32"):
            total.square().sum().backward()
        return leaf.grad

    assert_near(gradient(True), gradient(False))


@on_gpu
def test_a_mask_that_torch_copies_may_change_before_backward(device):
    q, k = randn(device, (1, 1, 1, 8), (1, 1, 5, 8), grad=True)
    with torch.inference_mode():
        frozen = torch.zeros(1, 5, device=device)
    expected = with_gradients(reference, exact(q), exact(k), exact(k))[0]
    for mask in (frozen.clone(), frozen):
        with enable() as counts:
            result = sdpa(q, k, k, mask)
            if mask is not frozen:
                mask.fill_(torch.nan)
            assert torch.autograd.grad(result.sum(), q)[0].isfinite().all()
        assert outcomes(counts, "_backward") == {"": 1}
        assert_near(result, expected)


@on_gpu
def test_a_selective_checkpoint_saves_it(device):
    saved = [aten._scaled_dot_product_efficient_attention.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    with enable() as counts:
        checkpoint(
            sdpa, *worth_taking(device), use_reentrant=False, context_fn=contexts
        ).sum().backward()
    assert outcomes(counts) == outcomes(counts, "_backward") == {"": 1}


@on_gpu
@each(
    "call",
    [
        lambda *x: sdpa(*(TwoTensor(one, one.clone()) for one in x)).b,
        torch.func.grad(lambda *x: sdpa(*x).square().sum(), 2),
        lambda *x: torch.vmap(sdpa)(*(one[None] for one in x)),
    ],
    ids=["subclass", "grad", "vmap"],
)
def test_subclasses_and_transforms_reach_it(device, call):
    inputs = worth_taking(device, grad=False)
    with enable() as counts:
        result = call(*inputs)
    assert set(outcomes(counts)) == {""}
    assert_near(result, call(*inputs))


@on_attention_routes
def test_what_torch_runs_unfused_stays_so_with_our_products(device):
    q, k, v = worth_taking(device)
    backends = [SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION]
    with enable() as counts:
        sdpa(q[0, 0], k[0, 0], v[0, 0]), sdpa(q[None], k[None], v[None])
        with sdpa_kernel(backends, set_priority=True):
            sdpa(q, k, v), sdpa(q, k[:, :2], v[:, :2], enable_gqa=True)
    assert not outcomes(counts) and counts.taken == 8


@on_gpu
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("shape", "is_taken"),
    [(name, True) for name in ("gpt2", "vit", "cross", "t5", "windows", "1x8x2048x2048x80")]
    + [(sizes, False) for sizes in ("30x13x22x100x136", "4x7x110x1x136", "2x1x1x1648x139")],
)
def test_usual_shapes_are_taken_and_those_of_mostly_padding_are_not(
    device, shape, is_taken, backward
):
    (sizes,) = OPS["attention"].choose(shape)
    # With less shared memory, an SM would hold fewer short heads, and the gain would be another.
    with adjusted(shared_bytes=sys.maxsize), enable() as counts:
        OPS["attention"].inputs(sizes.but(backward=backward), device).run(sdpa)
    assert ("" in outcomes(counts)) == is_taken


@on_gpu
@pytest.mark.parametrize("trains", [True, False])
def test_multihead_attention_is_taken(device, trains):
    """In evaluation it takes its fast path, which calls the same op on a GPU."""
    x = worth_taking(device)[0].transpose(1, 2).flatten(2)
    layer = torch.nn.MultiheadAttention(x.shape[2], 4, batch_first=True).train(trains)
    layer, twin = layer.to(device), copy.deepcopy(layer).double().cpu()
    with torch.set_grad_enabled(trains):
        with enable() as counts:
            result, _ = layer(x, x, x, need_weights=False)
        assert_near(result, twin(*[exact(x)] * 3, need_weights=False)[0])
    assert outcomes(counts) == {"": 1}


@on_gpu
@pytest.mark.parametrize("is_padded", [False, True])
def test_a_transformers_model_is_taken(device, is_padded):
    transformers = pytest.importorskip("transformers")
    _, heads, tokens, size = worth_taking(device)[0].shape
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=heads * size,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=heads,
        num_key_value_heads=2,
    )
    model = transformers.LlamaForCausalLM(config).to(device)
    ids = torch.randint(16, (2, tokens), device=device)
    mask = torch.ones_like(ids)
    mask[0, -2:] = not is_padded

    def step():
        loss = model(ids, attention_mask=mask, labels=ids).loss
        return loss, *torch.autograd.grad(loss, model.model.embed_tokens.weight)

    with enable() as counts:
        results = step()
    assert outcomes(counts) == {"": 2}
    assert_near(results, step())
