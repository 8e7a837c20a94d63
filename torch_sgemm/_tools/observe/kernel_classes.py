"""Sorts a profile's kernels into a few classes, by their names."""

import functools
import re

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


@functools.lru_cache(4096)
def class_of(kernel: str) -> str:
    matches = (name for name, pattern in _PATTERNS.items() if re.search(pattern, kernel, re.I))
    return next(matches, "other")
