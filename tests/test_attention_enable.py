"""enable() puts our kernels behind torch's own attention, and breaks nothing that worked."""

import contextlib
import copy
import dataclasses
import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from attention_routes import (
    StandIn,
    assert_matches_float64,
    exact,
    on_attention_routes,
    outcomes,
    reference,
    skip_before_hopper,
    with_gradients,
    worth_taking,
)
from op_routes import (
    assert_near,
    invented_hopper,
    randn,
    run_python,
    switch,  # noqa: F401
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_sgemm
from torch_sgemm import enable
from torch_sgemm._attention_shapes import parse_attention_shapes

pytestmark = pytest.mark.usefixtures("switch")
sdpa = F.scaled_dot_product_attention


@on_attention_routes
@pytest.mark.parametrize("kv_heads", [4, 2])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_attention_is_taken_and_is_no_product(device, kv_heads, mode):
    with mode(), enable() as counts:
        inputs = worth_taking(device, kv_heads, grad=torch.is_grad_enabled())
        results = with_gradients(sdpa, *inputs, is_causal=True, enable_gqa=True)
    assert counts.report() == "scaled_dot_product_attention: 1 taken, 0 left to torch"
    assert (counts.taken, counts.passed_on) == (0, 0)
    with mode():
        by_name = torch_sgemm.scaled_dot_product_attention
        expected = assert_matches_float64(by_name, *inputs, is_causal=True, enable_gqa=True)
    assert all(map(torch.equal, results, expected))


@on_attention_routes
def test_a_call_by_name_is_not_counted(device):
    with enable() as counts:
        torch_sgemm.scaled_dot_product_attention(*worth_taking(device))
    assert not outcomes(counts)


@contextlib.contextmanager
def tf32():
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def within(context):
    def call(*inputs):
        with context(inputs[0].device.type):
            return sdpa(*inputs)

    return call


LEFT_TO_TORCH = [
    ("the dtype is not float32", lambda *x: sdpa(*(one.double() for one in x))),
    ("the dtype is not float32", within(torch.autocast)),
    ("TF32 is allowed", within(lambda _: tf32())),
    ("another backend", within(lambda _: sdpa_kernel(SDPBackend.MATH))),
    ("only kernel='auto'", within(lambda _: enable("ieee"))),
    ("over 256", lambda q, k, v: sdpa(q, k, v[..., :1].repeat(1, 1, 1, 260))),
    ("a size is 0", lambda q, k, v: sdpa(q[:, :, :0], k, v)),
    ("nested", lambda *x: sdpa(*(torch.nested.as_nested_tensor(one) for one in x)).unbind()[1]),
    ("subclass", lambda *x: sdpa(*(TwoTensor(one, one.clone()) for one in x)).b),
    ("torch.func", torch.func.grad(lambda *x: sdpa(*x).sum(), 2)),
]


@on_attention_routes
@pytest.mark.filterwarnings("ignore:.*while TF32 is allowed", "ignore:.*nested tensors")
@pytest.mark.parametrize(("reason", "call"), LEFT_TO_TORCH, ids=[why for why, _ in LEFT_TO_TORCH])
def test_a_call_left_to_torch_has_its_reason(device, reason, call):
    inputs = [x.contiguous() for x in worth_taking(device, grad=False)]
    with enable() as counts:
        result = call(*inputs)
    ((why, calls),) = outcomes(counts).items()
    assert reason in why and calls == 1 and f"  1 because {why}" in counts.report()
    assert_near(result, call(*inputs))


def test_an_older_gpu_and_a_call_that_we_would_lose_are_left_to_torch():
    q, k, v, bias = randn("cpu", (3, 2, 4, 5, 8), (2, 2, 6, 8), (2, 1, 6, 7), (5, 6), grad=True)
    slower, faster = StandIn(is_faster=False), StandIn()
    with enable() as counts:
        slower.run(lambda: sdpa(q, k, v, bias, enable_gqa=True))
        with torch.no_grad():
            slower.run(lambda: sdpa(q, k, v, bias > 0, enable_gqa=True))
        faster.run(lambda: sdpa(q, q, q), device=invented_hopper(has_wgmma=False))
    assert not slower.launches and not faster.launches
    assert outcomes(counts) == {
        "torch is faster at these sizes": 2,
        "the kernels need a Hopper GPU, and a build for it": 1,
    }
    for p, trains in zip(slower.judged, [True, False], strict=True):
        sizes = (p.batch, p.heads, p.kv_heads, p.queries, p.keys, p.head_size, p.value_size)
        assert sizes == (6, 4, 2, 5, 6, 8, 7)
        assert (p.needs_gradients, bool(p.bias[0]), not p.allowed[0]) == (trains,) * 3


def test_without_room_for_one_head_torch_takes_over_unless_the_bits_must_repeat():
    class Full(StandIn):
        def workspace_bytes(self, problem, is_backward):
            return None

    inputs = worth_taking("cpu", grad=False)
    with enable() as counts:
        result = Full().run(lambda: sdpa(*inputs))
        with pytest.raises(torch.OutOfMemoryError):
            Full().run(lambda: sdpa(*inputs, dropout_p=0.5))
        with deterministic(), pytest.raises(torch.OutOfMemoryError):
            Full().run(lambda: sdpa(*inputs))
    assert outcomes(counts) == {"there is no memory for the workspace": 1}
    assert torch.equal(result, sdpa(*inputs))


@on_attention_routes
def test_bad_input_gets_torchs_own_error(device):
    q, k, v = worth_taking(device)
    mask = q.new_zeros(q.shape[2], q.shape[2])
    for call in [
        lambda: sdpa(q, k[..., 1:], v),
        lambda: sdpa(q, k.double(), v),
        lambda: sdpa(q, k[:, :3], v[:, :3], enable_gqa=True),
        lambda: sdpa(q, k, v, mask.long()),
        lambda: sdpa(q[0], k[0], v[0], mask[1:]),
        lambda: sdpa(q[0], k[0], v[0], dropout_p=2),
        lambda: sdpa(q[None], k[None], v[None], mask, is_causal=True),
    ]:
        with pytest.raises(RuntimeError) as theirs:
            call()
        with enable(), pytest.raises(RuntimeError) as ours:
            call()
        assert str(ours.value) == str(theirs.value)


@on_attention_routes
def test_the_result_lies_in_memory_as_torchs(device):
    q, k, v = worth_taking(device)
    for inputs in [(q, k, v), (q, k[:, :2], v[:, :2]), (q, k[:1], v[:1]), (q[None], k, v)]:
        with enable() as counts:
            result = sdpa(*inputs, enable_gqa=True)
        assert outcomes(counts) == {"": 1}
        assert result.stride()[-4:] == sdpa(*inputs, enable_gqa=True).stride()[-4:]


@on_attention_routes
def test_what_only_torchs_unfused_route_allows_goes_on_working(device):
    def penalty(function, *inputs):
        result = function(*inputs).mul_(2)
        (grad,) = torch.autograd.grad(result.sin().sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(grad.square().sum(), inputs)

    inputs = [x[None] for x in worth_taking(device)]
    with enable() as counts:
        results = penalty(sdpa, *inputs)
    assert outcomes(counts) == {"": 1}
    assert_near(results, penalty(reference, *map(exact, inputs)))


@on_attention_routes
@pytest.mark.parametrize("is_fused", [True, False])
def test_what_torch_copies_may_be_overwritten_before_backward(device, is_fused):
    leaves = [x if is_fused else x[None] for x in worth_taking(device)]

    def gradients(function, leaves):
        inputs = [x * 1 for x in leaves]
        mask = torch.arange(leaves[1].shape[-2], device=leaves[1].device)[None] % 3 > 0
        result = function(*inputs, mask.expand(leaves[0].shape[-2], -1))
        for x in [mask] if is_fused else [mask, *inputs[:2]]:
            x.zero_()
        return torch.autograd.grad(result.sin().sum(), leaves)

    with enable() as counts:
        results = gradients(sdpa, leaves)
    assert outcomes(counts) == {"": 1}
    on_copies = gradients(lambda *x: reference(*map(torch.clone, x)), [exact(x) for x in leaves])
    assert_near(results, on_copies)


@on_attention_routes
def test_a_checkpoint_and_a_flop_counter_see_our_op(device):
    def checkpointed(*inputs):
        return checkpoint(sdpa, *inputs, use_reentrant=False)

    with enable() as counts, FlopCounterMode(display=False) as counter:
        assert_matches_float64(checkpointed, *worth_taking(device))
    assert outcomes(counts) == {"": 2}
    assert counter.get_flop_counts()["Global"][torch.ops.sgemm._attention_backward] > 0


@on_attention_routes
def test_backward_may_follow_the_block(device):
    def in_a_block(*inputs):
        with enable():
            return sdpa(*inputs)

    assert_matches_float64(in_a_block, *worth_taking(device))


def checkpointed_forward(inputs, reentrant, attention=sdpa):
    """Returns its backward pass, which checks that it sees the same dropout."""
    q, k, v = inputs
    v = torch.ones_like(v, requires_grad=True)
    result = checkpoint(attention, q, k, v, None, 0.5, use_reentrant=reentrant)

    def backward():
        result.backward(result.detach())
        assert_near(v.grad.sum(2), result.square().sum(2))

    return backward


def switched(is_on):
    return enable() if is_on else contextlib.nullcontext()


@on_attention_routes
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_as_it_computed_wherever_backward_is(device, reentrant):
    inputs = worth_taking(device)
    with enable():  # a backward pass ends whatever earlier tests have left waiting
        checkpointed_forward(inputs, reentrant)()
    for first, second in itertools.product([True, False], repeat=2):
        with switched(first):
            backward = checkpointed_forward(inputs, reentrant)
        with switched(not first), torch.no_grad():
            sdpa(*inputs)  # as a teacher would
        with switched(second):
            backward()

    waiting = {}
    for is_on in [True, False]:
        with switched(is_on):
            waiting[is_on] = checkpointed_forward(inputs, reentrant)
    for is_on, backward in waiting.items():
        with switched(is_on):
            backward()


def nested(*inputs):
    return checkpoint(sdpa, *inputs, use_reentrant=True)


@on_attention_routes
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("attention", [sdpa, nested], ids=["plain", "nested"])
@pytest.mark.parametrize("reseeds", [False, True])
@pytest.mark.parametrize("hooks", [contextlib.nullcontext, torch.autograd.graph.save_on_cpu])
def test_reentrant_checkpoints_with_and_without_enable_each_keep_their_dropout(
    device, attention, reseeds, hooks
):
    inputs = worth_taking(device)

    def under(is_on, work, *arguments):
        if reseeds:
            torch.manual_seed(0)
        with switched(is_on), hooks():
            return work(*arguments)

    for first, last in itertools.product([True, False], repeat=2):
        waiting = []
        for is_on in [first, not first, first]:
            under(not is_on, torch.no_grad()(sdpa), *inputs, None, 0.5)  # as a teacher would
            waiting.append(under(is_on, checkpointed_forward, inputs, True, attention))
        for backward in waiting:
            under(last, backward)
            under(last, lambda: checkpointed_forward(inputs, True)())  # a whole step in between


@on_attention_routes
@pytest.mark.parametrize("is_on", [False, True])
def test_a_reentrant_checkpoint_with_the_same_seed_misleads_no_other(device, is_on):
    inputs = worth_taking(device)
    torch.manual_seed(0)
    with switched(is_on):
        backward = checkpointed_forward(inputs, False)
    torch.manual_seed(0)
    with switched(not is_on):
        checkpointed_forward(inputs, True)()
    with switched(is_on):
        backward()


@on_attention_routes
@pytest.mark.parametrize("is_on", [False, True])
def test_enable_may_cover_part_of_a_reentrant_checkpoint(device, is_on):
    def both(*inputs):
        with enable():
            ours = sdpa(*inputs)
        return ours + sdpa(*inputs)

    backward = checkpointed_forward(worth_taking(device), True, both)
    with switched(is_on):
        backward()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("attention", [sdpa, nested], ids=["plain", "nested"])
@pytest.mark.parametrize("last", [False, True])
def test_a_reentrant_checkpoint_may_recompute_on_another_thread(attention, last):
    """As it does on a GPU."""
    inputs, kernels, waiting = worth_taking("cpu"), StandIn(), []
    for is_on in [True, False]:
        with switched(is_on):
            waiting.append(kernels.run(lambda: checkpointed_forward(inputs, True, attention)))
    with switched(last), ThreadPoolExecutor(1) as pool:
        list(pool.map(kernels.run, waiting))
    assert len(kernels.steps("key_gradients")) == 1


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_checkpoint_may_be_older_than_the_first_enable(is_inside):
    run_python(f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        from test_attention_enable import StandIn, checkpointed_forward, sdpa, torch, worth_taking
        from torch_sgemm._extension import _C

        def enabling(*arguments):
            _C.override_aten("auto", on_cpu=True)
            return sdpa(*arguments)

        def forward(reentrant, attention):
            torch.manual_seed(0)
            return checkpointed_forward(worth_taking("cpu"), reentrant, attention)

        def steps():
            waiting = [] if {is_inside} else [forward(False, sdpa), forward(True, sdpa)]
            if waiting:
                _C.override_aten("auto", on_cpu=True)
            for backward in [*waiting, forward(True, enabling)]:
                backward()

        kernels = StandIn()
        kernels.run(steps)
        assert len(kernels.steps("forward")) == 2
    """)


@pytest.mark.gpu
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("shape", "is_taken"),
    [(name, True) for name in ("gpt2", "vit", "cross", "t5", "windows", "1x8x2048x2048x80")]
    + [(sizes, False) for sizes in ("30x13x22x100x136", "4x7x110x1x136", "2x1x1x1648x139")],
)
def test_usual_shapes_are_taken_and_those_of_mostly_padding_are_not(shape, is_taken, backward):
    skip_before_hopper()
    (sizes,) = parse_attention_shapes(shape)
    with enable() as counts:
        dataclasses.replace(sizes, backward=backward).inputs("cuda").run(sdpa)
    assert ("" in outcomes(counts)) == is_taken


def test_both_passes_of_a_reentrant_checkpoint_get_one_verdict():
    class FasterInTraining(StandIn):
        def beats_torch(self, problem, needs_gradients):
            return needs_gradients

    with enable() as counts:
        FasterInTraining().run(lambda: checkpointed_forward(worth_taking("cpu"), True)())
    assert outcomes(counts) == {"": 2}


@on_attention_routes
def test_fake_and_meta_tensors_go_their_own_way(device):
    inputs = worth_taking(device)
    with enable() as counts:
        assert sdpa(*(x.to("meta") for x in inputs)).shape == inputs[0].shape
        with torch._subclasses.FakeTensorMode() as mode:
            assert sdpa(*map(mode.from_tensor, inputs)).shape == inputs[0].shape
    assert not outcomes(counts)


@on_attention_routes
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
    assert outcomes(counts) == ({"": 1} if trains or device == "cuda" else {})


@on_attention_routes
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


def test_enabling_is_silent_and_disabling_gives_torchs_attention_back():
    """It needs a process in which enable() has never run."""
    run_python(f"""
        import os, sys, tempfile
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        import torch
        from attention_routes import StandIn, with_gradients, worth_taking
        from torch_sgemm._extension import _C

        inputs, kernels = worth_taking("cpu"), StandIn()
        def state():
            table = torch._C._dispatch_dump_table("aten::scaled_dot_product_attention")
            results = with_gradients(torch.nn.functional.scaled_dot_product_attention, *inputs)
            kinds = [(line.split(":")[0], line.split("[")[-1]) for line in table.splitlines()]
            return kinds, results[0].grad_fn.name(), [x.tolist() for x in results]

        before = state()
        with tempfile.TemporaryFile() as errors:
            stderr = os.dup(2)
            os.dup2(errors.fileno(), 2)
            _C.override_aten("auto", on_cpu=True)
            os.dup2(stderr, 2)
            assert errors.tell() == 0
        assert kernels.run(state) != before
        _C.override_aten(None)
        assert kernels.run(state) == before
    """)
