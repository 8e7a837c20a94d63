"""Attention under torch.compile and torch.export, by name and through enable()."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from attention_routes import (
    assert_matches_float64,
    on_attention_routes,
    outcomes,
    with_gradients,
    worth_taking,
)
from op_routes import (
    assert_near,
    randn,
    switch,  # noqa: F401
)
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from torch_sgemm import enable
from torch_sgemm import scaled_dot_product_attention as attention

pytestmark = pytest.mark.usefixtures("fresh_compiler", "switch")
sdpa = F.scaled_dot_product_attention
BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


class Recorder:
    """A backend that keeps each forward graph."""

    def __init__(self):
        self.graphs = []

    def __call__(self, module, inputs):
        def keep(graph, _):
            self.graphs.append(graph)
            return graph

        return aot_autograd(fw_compiler=keep, bw_compiler=lambda graph, _: graph)(module, inputs)

    def ours(self):
        return ["sgemm._attention" in graph.code for graph in self.graphs]


class Attend(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, v):
        return self.function(q, k, v, is_causal=True, enable_gqa=True)


@on_attention_routes
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("function", [attention, sdpa], ids=["by name", "enabled"])
def test_one_dynamic_graph_serves_every_length(device, backend, function):
    compiled = torch.compile(
        lambda *inputs, **options: function(*inputs, **options),
        backend=backend,
        fullgraph=True,
        dynamic=True,
    )
    with enable() as counts, torch._dynamo.config.patch(error_on_recompile=True):
        for longer in [1, 3]:
            q, k, v = worth_taking(device, kv_heads=2, longer=longer)
            (bias,) = randn(device, (4, q.shape[2], q.shape[2]), grad=True)
            assert_matches_float64(compiled, q, k, v, bias, enable_gqa=True)
    assert outcomes(counts) == ({"": 2} if function is sdpa else {})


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
def test_a_length_that_depends_on_data_may_be_zero(device):
    def to_chosen(q, k, chosen):
        k = k[:, :, chosen]
        return attention(q, k, k)

    compiled = torch.compile(to_chosen, backend="aot_eager", fullgraph=True)
    q, k = randn(device, (2, 2, 5, 4), (2, 2, 6, 4), grad=True)
    for count in [3, 0]:
        chosen = torch.arange(6, device=device) < count
        expected = with_gradients(to_chosen, q, k, chosen)
        assert_near(with_gradients(compiled, q, k, chosen), expected)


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


@on_attention_routes
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_compiled_function_follows_the_switch(device, mode):
    with enable():  # a graph from before the first enable() has no guard
        pass
    backend, taken = Recorder(), []
    compiled = torch.compile(Attend(sdpa), backend=backend, fullgraph=True)
    with mode():
        inputs = worth_taking(device, grad=torch.is_grad_enabled())
        expected = Attend(sdpa)(*inputs)
        for kernel in ["ieee", "auto", "ieee", "auto"]:
            with enable(kernel) as counts:
                assert_near(compiled(*inputs), expected)
            taken.append(outcomes(counts).get("", 0))
        assert torch.equal(compiled(*inputs), expected)
    assert taken == [0, 1, 0, 1] and backend.ours() == [False, True]
    assert torch.compiler.config.cache_key_tag == ""


@on_attention_routes
def test_a_compiled_checkpoint_is_taken(device):
    compiled = torch.compile(
        lambda *x: checkpoint(sdpa, *x, use_reentrant=False), backend="aot_eager", fullgraph=True
    )
    with enable() as counts:
        assert_matches_float64(compiled, *worth_taking(device))
    assert outcomes(counts) == {"": 2}


@on_attention_routes
def test_multihead_attention_is_taken_when_compiled(device):
    x = worth_taking(device)[0].transpose(1, 2).flatten(2)
    layer = torch.nn.MultiheadAttention(x.shape[2], 4, batch_first=True).to(device)

    def attend(x):
        return layer(x, x, x, need_weights=False)[0]

    with enable() as counts:
        results = with_gradients(torch.compile(attend, backend="aot_eager", fullgraph=True), x)
    assert outcomes(counts) == {"": 1}
    assert_near(results, with_gradients(attend, x))


@on_attention_routes
@pytest.mark.parametrize(
    ("reason", "change"), [("dtype", torch.Tensor.double), ("subclass", lambda x: TwoTensor(x, x))]
)
def test_a_call_left_to_torch_is_counted_as_it_is_compiled(device, reason, change):
    backend = Recorder()
    compiled = torch.compile(Attend(sdpa), backend=backend, fullgraph=True)
    inputs = [change(x) for x in worth_taking(device, grad=False)]
    with enable() as counts:
        compiled(*inputs), compiled(*inputs)
    ((why, calls),) = outcomes(counts).items()
    assert reason in why and calls == 1 and backend.ours() == [False]


@on_attention_routes
def test_compiled_autograd(device):
    q, k, v = inputs = worth_taking(device, kv_heads=2)
    loss = Attend(attention)(q, k, v).square().sum()
    expected = torch.autograd.grad(loss, inputs, retain_graph=True)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    assert_near([x.grad for x in inputs], expected)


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
def test_other_tracers_get_torchs_op(device):
    inputs = tuple(worth_taking(device, grad=False))
    with enable():
        for mode in ["real", "fake", "symbolic"]:
            assert "sgemm" not in make_fx(Attend(sdpa), tracing_mode=mode)(*inputs).code
        if hasattr(torch.jit, "trace"):  # newer torch has none
            assert "sgemm" not in str(torch.jit.trace(Attend(sdpa), inputs).graph)


@pytest.mark.slow
def test_the_caches_on_disk_keep_our_graph_and_torchs_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", f"{Path(__file__).parent}:{Path(__file__).parents[1]}")
    common = """
import sys, torch
from torch._dynamo.utils import counters
x = torch.ones(2, 2, 5, 8)
def is_cached():
    torch.compiler.reset()
    counters.clear()
    torch.compile(lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x))(x)
    return bool(counters["aot_autograd"]["autograd_cache_hit"])
"""
    enabled = """
import torch_sgemm
from attention_routes import StandIn, _C
override_aten = _C.override_aten
_C.override_aten = lambda kernel: override_aten(kernel, on_cpu=True)
for hit in [False, True]:
    kernels = StandIn()
    with torch_sgemm.enable():
        assert kernels.run(is_cached) == hit and len(kernels.launches) == 1
    assert kernels.run(is_cached) == hit and len(kernels.launches) == 1
"""
    without_package = "assert is_cached() and 'torch_sgemm' not in sys.modules"
    for source in [enabled, without_package]:
        done = subprocess.run([sys.executable, "-c", common + source], capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
