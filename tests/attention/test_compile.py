"""Attention under torch.compile and torch.export, by name and through enable()."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from tests.attention.routes import (
    assert_matches_float64,
    on_attention_routes,
    on_gpu,
    outcomes,
    without_flash,
    worth_taking,
)
from tests.support.tensors import assert_near, randn
from torch_sgemm import enable
from torch_sgemm import scaled_dot_product_attention as attention

pytestmark = pytest.mark.usefixtures("fresh_compiler", "switch")
sdpa = F.scaled_dot_product_attention
BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


class Attend(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, v):
        return self.function(q, k, v, is_causal=True, enable_gqa=True)


@on_attention_routes
@pytest.mark.parametrize("backend", BACKENDS)
def test_one_dynamic_graph_serves_every_length(device, backend):
    compiled = torch.compile(attention, backend=backend, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for longer in [1, 3]:
            q, k, v = worth_taking(device, kv_heads=2, longer=longer)
            (bias,) = randn(device, (4, q.shape[2], q.shape[2]), grad=True)
            assert_matches_float64(compiled, q, k, v, bias, enable_gqa=True)


@on_attention_routes
def test_odd_shapes_compile_by_name(device):
    compiled = torch.compile(attention, backend="aot_eager", fullgraph=True, dynamic=True)
    for shapes, options in [
        ([(5, 3), (6, 3), (6, 2)], {}),
        ([(3, 2, 1, 5, 3), (2, 4, 6, 3), (6, 2), (3, 1, 1, 5, 6)], {"scale": 0.2}),
        ([(12, 5, 3), (4, 6, 3), (6, 6, 2)], {"enable_gqa": True}),
    ]:
        assert_matches_float64(compiled, *randn(device, *shapes, grad=True), **options)


@on_attention_routes
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_compiled_dropout_follows_the_generator_into_backward(device, backend, is_checkpointed):
    def weights(q, k, v):
        return attention(q, k, v, dropout_p=0.5)

    @torch.compile(backend=backend, fullgraph=True)
    def twice(*x):
        return [
            checkpoint(weights, *x, use_reentrant=False) if is_checkpointed else weights(*x)
            for _ in range(2)
        ]

    q, k = randn(device, (2, 9, 4), (2, 8, 4))
    v, seen = torch.eye(8, device=device, requires_grad=True), []
    for seed in [1, None, 1]:
        if seed:
            torch.manual_seed(seed)
        first, second = twice(q, k, v)
        (dv,) = torch.autograd.grad((first + second).sum(), v)
        assert_near(dv[:, 0], (first + second).sum((0, 1)))
        assert not torch.equal(first, second)
        seen.append(first)
    assert not torch.equal(seen[0], seen[1])
    # On a GPU, torch gives a compiled checkpoint generators of its own, seeded on the first call.
    if not (is_checkpointed and device == "cuda"):
        assert torch.equal(seen[0], seen[2])


@on_gpu
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_one_graph_from_before_the_switch_follows_it(device, backend, mode):
    compiled = torch.compile(lambda *x: sdpa(*x), backend=backend, fullgraph=True, dynamic=True)
    with mode(), torch._dynamo.config.patch(error_on_recompile=True):
        for kernel, longer in [("ieee", 8), ("auto", 8), ("ieee", 24), ("auto", 24)]:
            q, k, v = worth_taking(device, longer=longer, grad=torch.is_grad_enabled())
            (bias,) = randn(device, (4, q.shape[2], q.shape[2]), grad=torch.is_grad_enabled())
            with enable(kernel) as counts:
                assert_matches_float64(compiled, q, k, v, bias)
            assert ("" in outcomes(counts)) == (kernel == "auto")


@on_gpu
def test_an_exported_program_is_taken(device):
    inputs = tuple(worth_taking(device, longer=3072, grad=False))
    module = torch.export.export(Attend(sdpa), inputs).module()
    with enable() as counts:
        result = module(*inputs)
    assert outcomes(counts) == {"": 1}
    assert_near(result, module(*inputs))


@on_attention_routes
@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_our_op_only_where_it_is_named(device, strict):
    inputs = tuple(worth_taking(device, kv_heads=2, grad=False))

    def graphs(function):
        program = torch.export.export(Attend(function), inputs, strict=strict)
        programs = [program, program.run_decompositions({}), program.run_decompositions()]
        for each in programs:
            assert_near(each.module()(*inputs), Attend(sdpa)(*inputs))
        return [each.graph_module.code for each in programs]

    before = graphs(sdpa)
    with enable():
        assert graphs(sdpa) == before and "sgemm" not in "".join(before)
    assert all("sgemm" in code for code in graphs(attention))


@on_attention_routes
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tracers_get_torchs_op(device):
    inputs = tuple(worth_taking(device, kv_heads=2, grad=False))
    with enable(), without_flash():
        for mode in ["real", "fake", "symbolic"]:
            assert "sgemm" not in make_fx(Attend(sdpa), tracing_mode=mode)(*inputs).code
        if hasattr(torch.jit, "trace"):  # newer torch has none
            assert "sgemm" not in str(torch.jit.trace(Attend(sdpa), inputs).graph)
