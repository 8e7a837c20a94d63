"""The planner and the cost models are pure functions, so their tests invent the GPUs."""

from torch_sgemm._extension import _C


def gpu(name, capability, sm_count, shared_kb, tflops, tensor_ratio, terabytes, **other):
    facts = {"code_capability": capability, "has_wgmma": capability == 90} | other
    return _C.Device(
        name=name,
        capability=capability,
        sm_count=sm_count,
        shared_per_block=shared_kb * 1024,
        shared_per_sm=(shared_kb + 1) * 1024,
        l2_bytes=40 << 20,
        fma_flops=tflops * 1e12,
        tensor_ratio=tensor_ratio,
        bytes_per_second=terabytes * 1e12,
        **facts,
    )


HOPPER = gpu("Hopper", 90, 132, 227, 67, 7.4, 3.35)
HOPPER_WITH_FASTER_MEMORY = gpu("H200", 90, 132, 227, 67, 7.4, 4.8)
HOPPER_FROM_PTX = gpu("Hopper", 90, 132, 227, 67, 7.4, 3.35, code_capability=80, has_wgmma=False)
AMPERE = gpu("A100", 80, 108, 163, 19.5, 8, 2)
TURING = gpu("T4", 75, 40, 64, 8.1, 4, 0.32)
BLACKWELL = gpu("B200", 100, 148, 227, 74.4, 14, 7.7)
WORKSTATIONS = [
    gpu("L40S", 89, 142, 99, 91.6, 2, 0.864),
    gpu("RTX A6000", 86, 84, 99, 38.7, 2, 0.768),
    gpu("L4", 89, 58, 99, 30.3, 2, 0.3),
    gpu("RTX PRO 6000", 120, 188, 99, 126, 2, 1.79),
]
GEFORCE = gpu("RTX 4090", 89, 128, 99, 82.6, 1, 1.01)
GEFORCES = [
    gpu("RTX 3090", 86, 82, 99, 35.6, 1, 0.936),
    GEFORCE,
    gpu("RTX 5090", 120, 170, 99, 104.8, 1, 1.79),
]
WITHOUT_CODE = gpu("T4", 75, 40, 64, 8.1, 4, 0.32, code_capability=0)
GPUS = [HOPPER, HOPPER_FROM_PTX, AMPERE, TURING, BLACKWELL, WORKSTATIONS[0], GEFORCE]
EVERY_CARD = [*GPUS, *WORKSTATIONS[1:], *GEFORCES[::2]]
