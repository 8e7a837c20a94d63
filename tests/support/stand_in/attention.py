"""As csrc/attention/attention.h describes them."""

import copy

import numpy as np

from tests.support.stand_in.memory import array_at, workspace_of

TILE = 64


def _heads(view, *shape, dtype=np.float32):
    return array_at(view[0], shape, view[1:], dtype)


def _kept(p):
    shape = (p.batch, p.heads, p.queries, p.keys)
    assert 0 <= p.dropout_p < 1
    heads = (p.first_head + b * p.heads_per_batch + h for b, h in np.ndindex(shape[:2]))
    draws = [np.random.default_rng([p.seed, p.offset, head]).random(shape[2:]) for head in heads]
    return np.reshape(draws, shape) >= p.dropout_p


def _as_one_entry(launch):
    """Packed sequences become one with a mask. `places` says where its log-sum-exps are kept."""
    p = copy.copy(launch)
    p.sequences, p.seen = p.batch, True
    p.places = np.arange(p.batch)[:, None], np.arange(p.queries)
    if not p.starts[0]:
        return p
    assert not (p.bias[0] or p.allowed[0] or p.dropout_p or p.logits)
    assert not any(view[1] for view in (p.q, p.k, p.v, p.out, p.grad, p.dq, p.dk, p.dv))
    queries, keys = (np.diff(array_at(x, [p.batch + 1], dtype=np.int32)) for x in p.starts)
    assert (queries.sum(), keys.sum()) == (p.queries, p.keys)
    of_query, of_key = (np.arange(p.batch).repeat(x) for x in (queries, keys))
    query, key = (np.concatenate([*map(np.arange, x)]) for x in (queries, keys))
    last_key = query + p.aligns_ends * (keys - queries)[of_query]
    p.seen = (of_query[:, None] == of_key) & ((key <= last_key[:, None]) | (not p.is_causal))
    if p.step == "query_gradients":
        assert p.window == (0, p.batch * p.heads, 0, p.queries)
    p.batch, p.is_causal, p.window = 1, False, (0, p.heads, 0, p.queries)
    p.places = of_query[None], query
    return p


def _log_sums(p):
    """Indexed by `places`, they have the heads after the queries."""
    return _heads(p.log_sums, p.sequences, p.heads, p.kept_log_sums, 1).swapaxes(1, 2)


class _Operands:
    def __init__(self, p):
        assert min(p.batch, p.heads, p.kv_heads, p.queries, p.keys, p.head_size, p.value_size) >= 1
        assert p.heads % p.kv_heads == 0 and max(p.head_size, p.value_size) <= 256
        assert not (p.bias[0] and p.allowed[0])
        self.rows, self.key_rows = (p.batch, p.heads, p.queries), (p.batch, p.kv_heads, p.keys)
        self.q = _heads(p.q, *self.rows, p.head_size).astype(float)
        self.k, self.v = (
            _heads(view, *self.key_rows, size).astype(float).repeat(p.heads // p.kv_heads, 1)
            for view, size in [(p.k, p.head_size), (p.v, p.value_size)]
        )
        self.out = _heads(p.out, *self.rows, p.value_size)
        self.factors = _kept(p) / (1 - p.dropout_p)
        self.logits = p.scale * self.q @ self.k.swapaxes(2, 3)
        if p.bias[0]:
            self.logits += _heads(p.bias, *self.rows, p.keys)
        if p.allowed[0]:
            self.logits[~_heads(p.allowed, *self.rows, p.keys, dtype=bool)] = -np.inf
        if p.is_causal:
            self.logits[..., ~np.tri(p.queries, p.keys, dtype=bool)] = -np.inf
        self.logits = np.where(p.seen, self.logits, -np.inf)


class Kernels:
    """It follows each backward pass through its launches, which must share one workspace."""

    def __init__(self):
        self._passes = 0

    def __call__(self, launch):
        getattr(self, launch.step)(_as_one_entry(launch))

    def forward(self, p):
        x = _Operands(p)
        workspace_of(p)[0] = 0
        peak = np.nan_to_num(x.logits.max(3, keepdims=True), neginf=0).astype(np.float32)
        weights = np.exp(x.logits - peak)
        sums = weights.sum(3, keepdims=True)
        inverse_sum = np.divide(1, sums, out=np.zeros_like(sums), where=sums != 0)
        x.out[...] = (weights * inverse_sum * x.factors) @ x.v
        if p.log_sums[0]:
            _log_sums(p)[...] = np.inf
            _log_sums(p)[p.places] = (peak + np.log(np.where(sums == 0, 1, sums))).swapaxes(1, 2)

    def _backward(self, p):
        x = _Operands(p)
        weights = np.exp(x.logits - _log_sums(p)[p.places].swapaxes(1, 2))
        grad = _heads(p.grad, *x.rows, p.value_size).astype(float)
        of_weights = grad @ x.v.swapaxes(2, 3) * x.factors
        of_logits = weights * (of_weights - (grad * x.out).sum(3, keepdims=True))
        assert workspace_of(p)[0] == self._passes % 255 + 1
        return x, grad, weights * x.factors, of_logits

    def backward_split(self, p):
        self._passes += 1
        workspace_of(p)[0] = self._passes % 255 + 1
        self._visits = np.zeros((p.batch * p.heads, p.queries), int)

    def query_gradients(self, p):
        x, _, _, of_logits = self._backward(p)
        first_head, heads, first_query, queries = p.window
        assert 0 <= first_head < first_head + heads <= p.batch * p.heads
        assert 0 <= first_query < first_query + queries <= p.queries and first_query % TILE == 0
        rows = slice(first_query, first_query + queries)
        self._visits[first_head : first_head + heads, rows] += 1
        for index in range(heads):
            head = divmod(first_head + index, p.heads)
            if p.dq[0]:
                dq = _heads(p.dq, *x.rows, p.head_size)
                dq[head][rows] = p.scale * of_logits[head][rows] @ x.k[head]
            if p.logits:
                strides = (queries * p.pitch, p.pitch, 1)
                array_at(p.logits, (heads, queries, p.keys), strides)[index] = of_logits[head][rows]

    def key_gradients(self, p):
        x, grad, weights, of_logits = self._backward(p)
        assert (self._visits == 1).all()
        for view, left, right in [(p.dk, of_logits, p.scale * x.q), (p.dv, weights, grad)]:
            if view[0]:
                size = right.shape[3]
                groups = (left.swapaxes(2, 3) @ right).reshape(
                    p.batch, p.kv_heads, -1, p.keys, size
                )
                _heads(view, *x.key_rows, size)[...] = groups.sum(2)

    def dropout_mask(self, p):
        array_at(p.kept, (p.batch, p.heads, p.queries, p.keys), dtype=bool)[...] = _kept(p)
