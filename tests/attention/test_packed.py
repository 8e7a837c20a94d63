"""Sequences of different lengths, packed one after another: torch's cu_seqlens."""

import contextlib
import copy
import functools
import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.attention.checks import PADDED_SIZES, PLAIN, REPAIRED, ROUTES
from tests.attention.packed import BOTTOM_RIGHT, MASK_TYPES, Packed
from tests.attention.routes import exact, on_attention_routes, on_gpu, outcomes, reference
from tests.emulator import Emulator
from tests.emulator.attention import EmulatedAttention
from tests.support.backend import StandIn, adjusted, skip
from tests.support.output_checks import differing
from tests.support.routes import assert_torchs_own_errors, launches_nothing, needs_kernels
from tests.support.tensors import assert_near, randn, with_gradients
from torch_sgemm import enable
from torch_sgemm._tools.attention import Case

pytestmark = pytest.mark.usefixtures("switch")
each = pytest.mark.parametrize
aten = torch.ops.aten
both_mainloops = each("emulator", ["hopper", "ada"], indirect=True)
# Queries and keys: none, one, whole tiles, and more of either, also by over a tile.
UNEVEN = [(0, 0), (70, 5), (0, 3), (1, 1), (64, 64), (4, 0), (9, 130), (0, 0)]
LONG = [*UNEVEN, (385, 385), (200, 577), (513, 190), (128, 192), (63, 65)]


@pytest.fixture
def emulator(request):
    with contextlib.closing(Emulator(gpu=getattr(request, "param", "hopper"))) as emulator:
        yield emulator


@pytest.fixture
def taking_all():
    with adjusted(take=True):
        yield


def emulated(emulator, packed):
    return packed.run(EmulatedAttention(emulator, packing=packed.packing))


@both_mainloops
@each("mask_type", MASK_TYPES)
def test_emulated_masks(emulator, mask_type):
    packed = Packed.of(UNEVEN, Case(size=8, heads=1), mask_type, most_queries=200)
    packed.check(emulated(emulator, packed))


@both_mainloops
@each(("size", "family"), [(64, REPAIRED), (128, PLAIN), (256, "normal")])
def test_emulated_blocks_of_each_size_with_grouped_queries(emulator, size, family):
    """A block of the second has several warpgroups."""
    lengths = [(3, 20), (200 if size == 128 else 20, 66)]
    case = Case(size=8, value_size=size, heads=2, key_heads=1, family=family)
    packed = Packed.of(lengths, case, BOTTOM_RIGHT)
    packed.check(emulated(emulator, packed))


def test_a_sequence_gets_the_bits_and_the_verdicts_that_it_would_alone(emulator):
    case = Case(heads=4, key_heads=2, size=16)
    cases = [
        case.but(queries=n, keys=90 - 4 * n, family=x)
        for n, x in zip((19, 1, 9), ROUTES, strict=True)
    ]
    sequences = [each.inputs() for each in cases]
    packed = Packed([sequences[0].all_nan(), *sequences])
    attention = EmulatedAttention(emulator, packing=packed.packing)
    together = packed.run(attention)
    assert attention.plain_backward.tolist() == [[1, 1], [0, 0], [1, 1], [0, 0]]
    for inputs, outputs in zip(sequences, together[1:], strict=True):
        assert differing(outputs, inputs.run(EmulatedAttention(emulator))) == []


@each("starts", [[0, 10, 69, 20, 70], [0, 10, 2**31 - 1, -5, 30]], ids=str)
def test_bad_starts_reach_nothing_outside_the_tensors(emulator, starts):
    """The emulator would fault. torch's kernel checks nothing."""
    packed = Packed.of([(10, 10), (60, 60)], Case(size=8, heads=1))
    starts = torch.tensor(starts, dtype=torch.int32)
    packed.packing = packed.packing._replace(query_starts=starts, key_starts=starts)
    Packed(packed.sequences[:1]).check(emulated(emulator, packed)[:1])


def test_tokens_outside_every_sequence_are_left_alone(emulator):
    packed = Packed.of([(130, 130), (20, 30), (9, 9)], Case(size=8, heads=1))
    query_starts, key_starts = (x[1:3] for x in packed.packing[:2])
    packed.packing = packed.packing._replace(query_starts=query_starts, key_starts=key_starts)
    before, inside, after = emulated(emulator, packed)
    assert all(x.isnan().all() for x in (*before.values(), *after.values()))
    Packed(packed.sequences[1:2]).check([inside])


@on_attention_routes
@each("mask_type", MASK_TYPES)
@each(("key_heads", "most_queries"), [(4, None), (2, 140)])
def test_both_ops_are_taken(device, taking_all, mask_type, key_heads, most_queries):
    case = Case(size=8, value_size=12, heads=4, key_heads=key_heads)
    packed = Packed.of(UNEVEN, case, mask_type, most_queries, device)
    with enable() as counts:
        outputs = packed.run(packed.fused_op)
    packed.check(outputs)
    assert outcomes(counts) == outcomes(counts, "_backward") == {"": 1}


def test_without_room_for_all_heads_it_takes_some_at_a_time():
    packed = Packed.of(UNEVEN, Case(size=8, heads=4))
    with StandIn() as whole, enable():
        packed.run(packed.fused_op)
    cap = whole.steps("forward")[0].workspace[1] - 1
    with StandIn() as parts, adjusted(scratch_cap=cap), enable():
        packed.check(packed.run(packed.fused_op))
    assert [x.heads for x in parts.steps("forward")] == [2, 2]


def forward_op(q, starts, key_starts=None, most=(70, 70), bias=None, keeps_log_sums=True):
    key_starts = starts if key_starts is None else key_starts
    return aten._efficient_attention_forward(
        q, q, q, bias, starts, key_starts, *most, 0.0, 0, keeps_log_sums
    )


def small_call(device):
    return *randn(device, (1, 75, 2, 8)), torch.tensor([0, 70, 70, 75], device=device).int()


@on_attention_routes
@each("keeps_log_sums", [False, True])
@each("most", [(70, 70), (1000, 1)], ids=str)
def test_the_outputs_lie_as_torchs_do(device, taking_all, keeps_log_sums, most):
    """torch's forward pass ignores the most keys."""
    q, starts = small_call(device)
    call = functools.partial(forward_op, most=most, keeps_log_sums=keeps_log_sums)
    with enable() as counts:
        out, log_sums, _, _, *lengths = call(q, starts)
    torchs = call(q, starts) if q.is_cuda else call(q.to("meta"), starts.to("meta"))
    assert outcomes(counts) == {"": 1} and lengths == list(torchs[4:])
    assert [(x.shape, x.stride()) for x in (out, log_sums)] == [
        (x.shape, x.stride()) for x in torchs[:2]
    ]
    last = exact(q[0, 70:]).transpose(0, 1)
    assert_near(out[0, 70:].transpose(0, 1), reference(last, last, last))
    if keeps_log_sums:
        assert_near(log_sums[2, :, :5], (last @ last.mT * 8**-0.5).logsumexp(2))
        assert log_sums[2, :, 5:32].isposinf().all() and log_sums[0, :, 70:96].isposinf().all()


@on_attention_routes
@launches_nothing
def test_bad_input_gets_torchs_own_error(device, taking_all):
    q, starts = small_call(device)
    log_sums, seed = q.new_zeros(3, 2, 96), torch.tensor(0)

    def backward(*most):
        aten._efficient_attention_backward(
            q, q, q, q, None, q, starts, starts, *most, log_sums, 0.0, seed, seed, 0, False
        )

    assert_torchs_own_errors(
        lambda: forward_op(q, starts.long()),
        lambda: forward_op(q, starts[None]),
        lambda: forward_op(q, starts[::2]),
        lambda: forward_op(q, starts, starts[1:]),
        lambda: forward_op(q.expand(2, -1, -1, -1), starts),
        lambda: forward_op(q, starts, most=(None, None)),
        lambda: aten._efficient_attention_forward(q, q, q, None, starts, None, 70, 70, 0.0, 0),
        lambda: backward(76, 70),
        lambda: backward(70, 0),
        lambda: backward(70, 76),
    )


@needs_kernels
@each(("length", "is_taken"), [(300, True), (3, False)])
def test_the_mean_length_decides(length, is_taken):
    starts = torch.arange(0, 9601, length, dtype=torch.int32)
    q = torch.empty(8).repeat(8).expand(1, 9600, 12, 64)
    gpu = StandIn(kernels={"attention": skip}, take=None)
    with gpu, enable() as counts, contextlib.suppress(NotImplementedError):
        forward_op(q, starts, most=(9600, 9600), keeps_log_sums=False)
    assert outcomes(counts) == {"" if is_taken else "torch is faster at these sizes": 1}


@on_gpu
@each("size", PADDED_SIZES)
@each(("mask_type", "family"), [*zip(MASK_TYPES, ROUTES, strict=True), (BOTTOM_RIGHT, "normal")])
def test_long_sequences_keep_the_contract_and_their_bits(
    device, taking_all, size, mask_type, family
):
    case = Case(size=size, heads=4, key_heads=2, family=family)
    packed = Packed.of(LONG, case, mask_type, 1000, device)
    backwards = Packed(packed.sequences[::-1], mask_type)
    with enable():
        outputs, again = packed.run(packed.fused_op), backwards.run(backwards.fused_op)
    packed.check(outputs)
    assert not any(map(differing, outputs, again[::-1]))


@on_gpu
@each("mask_type", MASK_TYPES)
@each("size", [64, 128])
def test_every_pairing_of_our_and_torchs_forward_and_backward(device, taking_all, mask_type, size):
    """Older torch is wrong where a shifted mask leaves a query no key."""
    lengths = [(n, m) for n, m in LONG if m >= (n if mask_type == BOTTOM_RIGHT else n > 0)]
    packed = Packed.of(lengths, Case(size=size, heads=3), mask_type, 600, device)

    def paired(forward, backward):
        def attention(*inputs, **_):
            with enable("auto" if forward else "ieee") as counts:
                result = packed.fused_op(*inputs)
            assert ("" in outcomes(counts)) == forward
            return result

        with enable("auto" if backward else "ieee") as counts:
            outputs = packed.inputs.run(attention)
        assert ("" in outcomes(counts, "_backward")) == backward
        return list(outputs.values())

    expected, *others = (paired(*pair) for pair in itertools.product([False, True], repeat=2))
    for results in others:
        assert_near(results, expected)
        assert [x.stride() for x in results] == [x.stride() for x in expected]


@on_gpu
def test_a_graph_replays_on_new_lengths(device, taking_all):
    (q, starts), graph = small_call(device), torch.cuda.CUDAGraph()
    with enable() as counts:
        forward_op(q, starts)
        with torch.cuda.graph(graph):
            out = forward_op(q, starts)[0]
    starts[1:3] = torch.tensor([2, 69])
    graph.replay()
    assert outcomes(counts) == {"": 2}
    assert_near(out, forward_op(q, starts)[0])


@on_gpu
@each("is_causal", [False, True])
def test_jagged_tensors_are_taken(device, is_causal):
    lengths = [900, 17, 640, 1, 1025, 333, 512, 700]
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=device)
    inputs = randn(device, *[(sum(lengths), 8, 64)] * 3, grad=True)

    def jagged(*values):
        nested = (
            torch.nested.nested_tensor_from_jagged(x, offsets, min_seqlen=1, max_seqlen=1025)
            for x in values
        )
        heads_first = (x.transpose(1, 2) for x in nested)
        result = F.scaled_dot_product_attention(*heads_first, is_causal=is_causal)
        return result.transpose(1, 2).values()

    def one_by_one(*values):
        sequences = zip(*(x.transpose(0, 1).split(lengths, 1) for x in values), strict=True)
        return torch.cat([reference(*x, is_causal=is_causal) for x in sequences], 1).transpose(0, 1)

    with enable() as counts:
        results = with_gradients(jagged, *inputs)
    assert outcomes(counts) == outcomes(counts, "_backward") == {"": 1}
    assert_near(results, with_gradients(one_by_one, *map(exact, inputs)))


@on_gpu
@pytest.mark.filterwarnings("ignore:.*nested tensors")
@torch.no_grad()
def test_a_padded_encoder_is_taken(device):
    """With a sequence of one token, torch would not fuse it."""
    layer = torch.nn.TransformerEncoderLayer(512, 8, 64, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 2).eval().to(device)
    (x,), twin = randn(device, (8, 700, 512)), copy.deepcopy(encoder).double().cpu()
    is_padding = torch.arange(700) >= torch.tensor([700, 2, 64, 650, 513, 400, 699, 555])[:, None]
    with enable() as counts:
        result = encoder(x, src_key_padding_mask=is_padding.to(device))
    assert outcomes(counts) == {"": 2} and not result[is_padding].any()
    assert_near(result, twin(exact(x), src_key_padding_mask=is_padding))
