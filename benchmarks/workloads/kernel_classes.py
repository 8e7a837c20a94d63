"""Sorts a profile's kernels into a few classes, by their names."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

HOST, OTHER = "host", "other"
# The first match decides. cuDNN comes before cuBLAS, since its kernels' names have "gemm" too.
_PATTERNS = {
    "our attention": r"\bsgemm::attention::",
    "our convolutions": r"\bsgemm::conv::",
    "our solvers": r"\bsgemm::linalg::",
    "our products": r"\bsgemm::",
    "element-wise": r"at::(native|cuda)|at_cuda_detail|\bcub::|^(triton|fused)_|^Mem(cpy|set)"
    r"|elementwise_kernel|indexing_backward|softmax_warp|layer_?norm|batch_?norm|\bbn_(fw|bw)",
    "torch's attention": r"fmha|flash_|sdpa",
    "cuDNN": r"cudnn|fprop|dgrad|wgrad|convolve|conv2d|winograd|fft[12]d_|flip_filter"
    r"|nchwToNhwc|nhwcToNchw|pointwise_mult_and_sum|RNN|LSTM",
    "cuBLAS/cuSOLVER": r"cublas|cusolver|cutlass|magma|nvjet|xmma|gem[mv]|splitK|epilogue::"
    r"|tr[sm][mv]|sy[rm][kv2]|herk|(po|ge|xx|sy)tr[fsid]|geqr|or[gm](qr|tr)|gesvd|svd_|syev|ste[dq]"
    r"|la(rf|cpy|set|scl|ed|ns|ng|sw)|(axpy|dot|nrm2|scal|copy|ger|iamax)_kernel",
}


def class_of(kernel: str) -> str:
    matches = (name for name, pattern in _PATTERNS.items() if re.search(pattern, kernel, re.I))
    return next(matches, OTHER)


def _longest_first(seconds: Mapping[str, float]) -> dict[str, float]:
    return dict(sorted(seconds.items(), key=lambda item: -item[1]))


def busy_seconds(spans: Iterable[tuple[float, float, str]]) -> dict[str, float]:
    """For each kernel, from the start and end of each run. Overlaps count for the earlier run:
    many of our kernels start early, and wait for the one before."""
    seconds: dict[str, float] = defaultdict(float)
    reached = -math.inf
    for start, end, kernel in sorted(spans):
        seconds[kernel] += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return _longest_first(seconds)


def shares(by_kernel: Mapping[str, float], wall_seconds: float) -> dict[str, float]:
    """Of a step's time, largest first. While no kernel runs, the GPU waits for the host."""
    seconds = defaultdict(float, {HOST: max(wall_seconds - sum(by_kernel.values()), 0)})
    for kernel, busy in by_kernel.items():
        seconds[class_of(kernel)] += busy
    total = sum(seconds.values())
    return {name: part / total for name, part in _longest_first(seconds).items() if part}
