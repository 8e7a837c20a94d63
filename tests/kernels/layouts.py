"""Ways to lay a batch of matrices out in memory, between guard bands of NaN."""

import torch

GUARD = 256  # floats; keeps the alignment
POISON = torch.tensor(torch.nan).view(torch.int32).item()


def _padded(size):
    return size // 4 * 4 + 4


# name: (batch, rows, cols) -> (batch stride, row stride, column stride, offset)
_ROW_MAJOR = {
    "dense": lambda b, r, c: (r * c, c, 1, 0),
    "aligned": lambda b, r, c: (r * _padded(c), _padded(c), 1, 0),
    "odd_stride": lambda b, r, c: (_padded(r * (_padded(c) + 1)), _padded(c) + 1, 1, 0),
    "odd_offset": lambda b, r, c: (r * _padded(c), _padded(c), 1, 1),
    "dense_offset": lambda b, r, c: (r * c, c, 1, 2),
    "odd_batch_stride": lambda b, r, c: (r * _padded(c) + 1, _padded(c), 1, 0),
    "spread": lambda b, r, c: (r * c * 4, c * 4, 2, 0),
    "batch_innermost": lambda b, r, c: (1, c * b, b, 0),
    "batch_between": lambda b, r, c: (c, c * b, 1, 0),
}
_REPEATING = {
    "same_rows": lambda b, r, c: (c, 0, 1, 0),
    "same_rows_offset": lambda b, r, c: (0, 0, 1, 1),  # a bias sliced from element 1
    "same_matrix": lambda b, r, c: (0, c, 1, 0),
    "same_entry": lambda b, r, c: (0, 0, 0, 0),
    "sliding": lambda b, r, c: (1, 1, 1, 0),
}
_STRIDES = _ROW_MAJOR | _REPEATING

# A name that ends in ".T" is column-major.
OUTPUT_LAYOUTS = [name + end for name in _ROW_MAJOR for end in ("", ".T")]
INPUT_LAYOUTS = [name + end for name in _STRIDES for end in ("", ".T")]


def poisoned(shape, layout, device):
    if layout.endswith(".T"):
        return poisoned((shape[0], shape[2], shape[1]), layout[:-2], device).mT
    *strides, offset = _STRIDES[layout](*shape)
    last = sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    memory = torch.full((offset + last + 1 + 2 * GUARD,), torch.nan, device=device)
    return memory.as_strided(shape, strides, GUARD + offset)


def laid_out(values, layout):
    """A view that holds `values`, or only some of them if the layout repeats entries."""
    view = poisoned(values.shape, layout, values.device)
    if layout.removesuffix(".T") not in _REPEATING:
        return view.copy_(values)
    if values.numel():
        inside = memory_of(view)[view.storage_offset() : -GUARD]
        inside.copy_(values.flatten()[: len(inside)])
    return view


def memory_of(view):
    return view.as_strided((view.untyped_storage().nbytes() // 4,), (1,), 0)


def take_result(view):
    """The entries, and whether anything around them was written. Leaves the view poisoned."""
    entries = view.clone()
    view.fill_(torch.nan)
    return entries, (memory_of(view).view(torch.int32) != POISON).any()
