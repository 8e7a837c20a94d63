"""scaled_dot_product_attention by name: what it takes and refuses, and the rest of torch."""

import functools
import inspect
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.func import vmap
from torch.nn.attention.bias import causal_lower_right
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.attention.routes import (
    ADA,
    OPTIONS,
    TURING,
    assert_matches_float64,
    exact,
    grouped,
    on_attention_routes,
    ours_and_exact,
    skip_unfit_gpu,
)
from tests.support.backend import StandIn, adjusted
from tests.support.routes import launches_nothing, needs_kernels
from tests.support.tensors import assert_near, derivatives, randn, with_gradients
from torch_sgemm import scaled_dot_product_attention as attention
from torch_sgemm._extension import _C

ops = torch.ops.sgemm


def test_the_signature_is_torchs():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema
    parameters = inspect.signature(attention).parameters.values()
    assert [(p.name, p.kind == p.KEYWORD_ONLY) for p in parameters] == [
        (argument.name, argument.kwarg_only) for argument in schema.arguments
    ]
    assert [p.default for p in parameters][3:] == [a.default_value for a in schema.arguments[3:]]


@on_attention_routes
@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 3), (6, 3), (6, 2), (6,)],
        [(3, 5, 3), (6, 3), (1, 6, 2), (3, 1, 6)],
        [(2, 1, 5, 3), (1, 4, 6, 3), (2, 1, 6, 2), (2, 1, 1, 6)],
        [(2, 3, 2, 70, 8), (2, 3, 2, 9, 8), (2, 3, 2, 9, 8), (2, 1, 2, 70, 9)],
        [(3, 2, 2, 5, 256), (3, 1, 2, 6, 256), (2, 6, 256), (3, 2, 2, 5, 6)],
    ],
    ids=str,
)
def test_any_rank_and_broadcast(device, shapes):
    q, k, v, bias = randn(device, *shapes, grad=True)
    assert_matches_float64(attention, q, k, v, bias)
    assert_matches_float64(attention, q, k, v, bias > -1, scale=0.1)


@on_attention_routes
def test_a_bias_gets_its_gradient_in_pieces(device):
    inputs = randn(device, (3, 4, 150, 8), (3, 2, 70, 8), (3, 2, 70, 8), (4, 150, 70), grad=True)
    for cap in [0, 1 << 19, 1 << 21]:
        with adjusted(scratch_cap=cap):
            assert_matches_float64(attention, *inputs, enable_gqa=True)


@on_attention_routes
def test_the_result_has_tokens_first_and_gradients_lie_as_their_inputs(device):
    q = torch.randn(2, 5, 4, 8, device=device).transpose(1, 2)
    k = torch.randn(5, 2, 4, 8, device=device).permute(1, 2, 0, 3)
    v = torch.randn(2, 4, 5, 8, device=device)
    result, *grads = with_gradients(attention, *(x.requires_grad_() for x in (q, k, v)))
    assert result.transpose(1, 2).is_contiguous()
    assert [x.stride() for x in grads] == [x.stride() for x in (q, k, v)]
    assert attention(q[0], k[0], v[0]).is_contiguous()


@on_attention_routes
@pytest.mark.parametrize("empty", ["batch", "heads", "queries", "keys", "value_size"])
@launches_nothing
def test_empty_sizes_give_zeros(device, empty):
    sizes = {"batch": 2, "heads": 2, "queries": 3, "keys": 4, "value_size": 5} | {empty: 0}
    b, h, queries, keys, size = sizes.values()
    shapes = (b, h, queries, 8), (b, h, keys, 8), (b, h, keys, size), (h, queries, keys)
    for inputs in [randn(device, *shapes[:count], grad=True) for count in (3, 4)]:
        results = derivatives(attention, inputs, 1)
        assert [x.shape for x in results] == [(b, h, queries, size), *(x.shape for x in inputs)]
        assert not any(x.any() for x in results)


@pytest.mark.parametrize(
    ("shapes", "options", "cause"),
    [
        ([(4,), (3, 4), (3, 4)], {}, r"shapes \[4\], .* at least 2 dimensions"),
        ([(3, 4), (3, 5), (3, 4)], {}, "one head size"),
        ([(3, 4), (3, 4), (2, 4)], {}, "one length"),
        ([(2, 1, 3, 4), (3, 1, 3, 4), (3, 4)], {}, "batch dimensions that broadcast"),
        ([(4, 3, 4), (2, 3, 4), (2, 3, 4)], {}, "unless enable_gqa=True"),
        ([(4, 3, 4), (2, 3, 4), (3, 3, 4)], {"enable_gqa": True}, "divide the query's"),
        ([(4, 3, 4), (0, 3, 4), (2, 3, 4)], {"enable_gqa": True}, "divide the query's"),
        ([(3, 4)] * 3, {"enable_gqa": True}, "a dimension of heads"),
        ([(3, 4)] * 3 + [(3, 4)], {}, r"attn_mask of shape \[3, 4\], .* to \[3, 3\]"),
        ([(3, 4)] * 3 + [(2, 3, 3)], {}, "attn_mask of shape"),
        ([(3, 4)] * 3, {"dropout_p": 1.5}, "dropout_p=1.5"),
        ([(3, 4)] * 3, {"dropout_p": -0.1}, "dropout_p=-0.1"),
        ([(3, 4)] * 3, {"dropout_p": torch.nan}, "dropout_p=nan"),
    ],
)
def test_a_bad_shape_or_option_is_named(shapes, options, cause):
    with pytest.raises(RuntimeError, match=f"sgemm.scaled_dot_product_attention: got .*{cause}"):
        attention(*randn("cpu", *shapes), **options)


def test_a_bad_dtype_or_device_is_named():
    x = torch.ones(3, 3)
    for inputs, cause in [
        ((x, x.double(), x), "dtypes float, double and float"),
        ((x.long(),) * 3, "one floating-point dtype"),
        ((x, x, x, x.long()), "attn_mask of dtype long"),
        ((x, x, x, x.double()), "attn_mask of dtype double"),
        ((x, x, x, x.to("meta")), "on cpu and meta"),
    ]:
        with pytest.raises(RuntimeError, match=cause):
            attention(*inputs)
    with pytest.raises(TypeError, match="key"):
        attention(x, None, x)


def test_the_inner_op_refuses_what_the_kernels_would_misread():
    x = torch.ones(2, 2, 3, 3)
    for inputs in [
        (x[0], x[0], x[0], None),
        (x, x.half(), x, None),
        (x, x[:1], x[:1], None),
        (x, x, x[:, :, 1:], None),
        (x, x[..., 1:], x, None),
        (x[:, :1], x, x, None),
        (x, x, x, x[..., 1:]),
        (x, x, x, x.half()),
    ]:
        call = functools.partial(ops._attention, *inputs, None, 0, False, None, True, True)
        with pytest.raises(RuntimeError, match="would not give it"):
            StandIn().run(call)


@pytest.mark.parametrize("saved", range(6), ids=["q", "k", "v", "mask", "result", "log_sums"])
@pytest.mark.parametrize(
    "change", [torch.Tensor.bfloat16, lambda x: x[..., :-2, :].clone()], ids=["dtype", "shape"]
)
def test_backward_refuses_what_a_hook_did_not_restore(saved, change):
    places = itertools.count()

    def pack(x):
        return change(x) if next(places) == saved else x

    def step():
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            result = attention(*grouped("cpu"), enable_gqa=True)
        result.sum().backward()

    with pytest.raises(RuntimeError, match="other dtypes, shapes or devices"):
        StandIn().run(step)


def test_what_the_kernels_do_not_cover_is_torchs():
    x, wide = randn("cpu", (2, 2, 5, 8), (2, 2, 5, 257))
    nested = torch.nested.nested_tensor([x[0], x[1, :, :3]])
    kernels = StandIn()

    def compare(*inputs):
        ours, theirs = attention(*inputs), F.scaled_dot_product_attention(*inputs)
        assert all(map(torch.equal, ours.unbind(), theirs.unbind()))

    def uncovered():
        compare(x.double(), x.double(), x.double())
        compare(wide, wide, x)
        compare(x, x, wide)
        compare(nested, nested, nested)
        compare(x[:, :, :3], x, x, causal_lower_right(3, 5))
        assert type(attention(*[TwoTensor(x, x.clone())] * 3)) is TwoTensor
        with torch.autocast("cpu"):
            compare(x, x.bfloat16(), x)
        assert attention(*[x.to("meta")] * 3).shape == x.shape

    compare(x, x, x)
    kernels.run(uncovered)
    assert not kernels.launches


@needs_kernels
@pytest.mark.parametrize(
    ("queries", "keys", "trains", "function", "is_ours"),
    [
        (5, 6, True, attention, True),
        (5, 6, True, vmap(attention), True),
        (1, 100, False, attention, True),
        (1, 100, True, attention, False),
        (1, 100, True, vmap(attention), False),  # whose tensors seem to need no gradient
        (70, 100, False, attention, False),
    ],
)
def test_on_turing_short_heads_and_decoding_are_ours(queries, keys, trains, function, is_ours):
    inputs = randn("cpu", *((2, 2, n, 8) for n in (queries, keys, keys)), grad=trains)
    with StandIn(TURING) as gpu:
        assert_matches_float64(function, *inputs)
    assert bool(gpu.launches) == is_ours


@needs_kernels
def test_the_op_says_what_an_older_gpu_lacks():
    inputs = randn("cpu", *[(1, 2, 70, 256)] * 3)
    with StandIn(ADA) as gpu:
        assert_matches_float64(attention, *inputs)
    assert gpu.launches
    with StandIn(TURING), pytest.raises(RuntimeError, match=r"needs compute capability 8\.0"):
        torch.ops.sgemm._attention(*inputs, None, None, 0.0, False, None, False, False)


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "keys", "trains"), [(49, 49, True), (1, 700, False)])
def test_short_heads_and_decoding_run_on_every_gpu(queries, keys, trains):
    inputs = randn("cuda", *((2, 2, n, 32) for n in (queries, keys, keys)), grad=trains)
    launches = _C.report_launches(lambda: assert_matches_float64(attention, *inputs))
    assert launches and all("attention" in x.function for x in launches)


@needs_kernels
def test_on_turing_a_dropout_that_rounds_to_none_has_second_derivatives():
    inputs = randn("cpu", *[(2, 5, 8)] * 3, grad=True)
    with StandIn(TURING) as gpu:
        results = derivatives(functools.partial(attention, dropout_p=1e-50), inputs, 2)
        assert_near(results, derivatives(attention, inputs, 2))
    assert gpu.steps("dropout_mask")


@pytest.mark.parametrize("device", ["cuda", "cuda:77"])
def test_fake_tensors_trace_whether_or_not_their_gpu_exists(device):
    with FakeTensorMode():
        x = torch.empty(2, 4, 300, 64, device=device)
        assert attention(x, x, x, is_causal=True).shape == x.shape


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_the_unfused_way_for_few_queries_and_many_keys(options):
    with StandIn(unfuse=True) as kernels:
        inputs, (ours, theirs) = grouped("cpu"), ours_and_exact("cpu", **options)
        assert ours(*inputs).transpose(1, 2).is_contiguous()
        assert_near(derivatives(ours, inputs, 2), derivatives(theirs, [*map(exact, inputs)], 2))
    assert kernels.problems and not kernels.steps("forward")


@pytest.mark.gpu
def test_few_queries_divide_many_keys_among_blocks():
    skip_unfit_gpu()
    inputs = randn("cuda", (1, 64, 64), *[(1, 20_000, 64)] * 2, grad=True)
    launches = _C.report_launches(lambda: assert_matches_float64(attention, *inputs))
    assert launches and not [x for x in launches if "attention" in x.function]


def test_by_name_it_runs_our_kernels_whatever_torch_would_prefer():
    kernels, x = StandIn(take=False), torch.ones(1, 1)
    with torch.device("cpu"), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        kernels.run(lambda: attention(torch.nn.Parameter(x), x, x))
    assert len(kernels.launches) == 1


@on_attention_routes
@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_follows_the_generator_through_a_checkpoint(device, reentrant):
    def step(wrap, seed):
        torch.manual_seed(0)
        inputs = grouped(device)
        torch.manual_seed(seed)
        result = wrap(lambda *x: attention(*x, dropout_p=0.5, enable_gqa=True), *inputs)
        result.square().sum().backward()
        return [result, *(x.grad for x in inputs)]

    plain = step(lambda function, *x: function(*x), 1)
    assert_near(step(lambda *x: checkpoint(*x, use_reentrant=reentrant), 1), plain)
    assert not torch.allclose(step(lambda function, *x: function(*x), 2)[0], plain[0])


@on_attention_routes
@pytest.mark.parametrize("p", [1, 1 - 1e-12])
def test_dropping_everything_gives_zeros(device, p):
    results = with_gradients(attention, *grouped(device), dropout_p=p, enable_gqa=True)
    assert all(x.eq(0).all() for x in results)


def test_a_graph_of_first_gradients_holds_no_logits():
    inputs, saved = randn("cpu", *[(2, 50, 4)] * 3, grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        StandIn().run(lambda: derivatives(attention, inputs, 1))
    assert max(x.numel() for x in saved) == 400


@on_attention_routes
def test_vmap_chooses_the_randomness(device):
    x = torch.randn(8, 8, device=device).expand(3, 8, 8)

    def distinct(randomness):
        results = vmap(lambda x: attention(x, x, x, dropout_p=0.5), randomness=randomness)(x)
        return len(results.unique(dim=0))

    assert (distinct("same"), distinct("different")) == (1, 3)
    with pytest.raises(RuntimeError, match="randomness"):
        distinct("error")


@on_attention_routes
def test_writing_to_the_result_is_noticed(device):
    result = attention(*grouped(device), enable_gqa=True).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@on_attention_routes
def test_flops_are_counted_as_for_torchs_fused_kernel(device):
    with FlopCounterMode(display=False) as counter:
        attention(*grouped(device), enable_gqa=True).sum().backward()
    logits = 2 * 4 * 5 * 6
    assert counter.get_flop_counts()["Global"] == {
        ops._attention: 2 * logits * (3 + 2),
        ops._attention_backward: 2 * logits * (3 * 3 + 2 * 2),
    }


@on_attention_routes
def test_the_ops_fake_kernels_match_the_real_ones(device):
    q, k, v, bias = grouped(device, grad=False)
    q, k = q.transpose(1, 2).contiguous().transpose(1, 2), k[:1].expand_as(k)
    inputs = (q, k, v, bias[None], torch.tensor([5], device=device), 0.2, True, None)
    out, log_sums = ops._attention(*inputs, True, True)
    for op, arguments in [
        (ops._attention, (*inputs, True, True)),
        (ops._attention_backward, (out.cos(), out, log_sums, *inputs, [True, True, False, True])),
        (ops._attention_dropout_mask, (inputs[4], [2, 4, 5, 6], 0.2)),
    ]:
        torch.library.opcheck(op, arguments)


@pytest.mark.gpu
def test_a_full_gpu_gets_smaller_parts():
    skip_unfit_gpu()
    inputs = randn("cuda", *[(16, 8, 2048, 64)] * 3)
    expected = attention(*inputs)
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + expected.nbytes + (44 << 20)
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        result = attention(*inputs)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_near(result, expected)


@pytest.mark.gpu
def test_memory_is_linear_with_the_gradient_of_a_bias_for_each_key():
    skip_unfit_gpu()
    inputs = randn("cuda", *[(2, 2, 32768, 32)] * 3, (2, 1, 1, 32768), grad=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    attention(*inputs).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 1 << 29  # the logits are 16 GiB
