"""Chooses the GPU architectures to compile for."""

import re
from collections.abc import Collection
from typing import NamedTuple

DEFAULT_ARCHITECTURES = ["7.5", "8.0+PTX", "9.0a", "10.0", "12.0"]
# The names that torch accepts in TORCH_CUDA_ARCH_LIST.
FAMILIES = {
    "Volta": ["7.0+PTX"],
    "Turing": ["7.5+PTX"],
    "Ampere": ["8.0", "8.6+PTX"],
    "Ampere+Tegra": ["8.7"],
    "Ada": ["8.9+PTX"],
    "Hopper": ["9.0+PTX"],
    "Blackwell": ["10.0", "10.3", "12.0", "12.1+PTX"],
    "Blackwell+Tegra": ["11.0"],
}


class Target(NamedTuple):
    capability: int
    is_ptx: bool = False
    suffix: str = ""

    @property
    def code(self) -> str:
        return f"{'compute' if self.is_ptx else 'sm'}_{self.capability}{self.suffix}"

    @property
    def flag(self) -> str:
        return f"-gencode=arch=compute_{self.capability}{self.suffix},code={self.code}"


def choose_targets(
    requested: str, visible: Collection[int], known: Collection[int]
) -> list[Target]:
    """What TORCH_CUDA_ARCH_LIST asks for; or else the visible GPUs; or else the default list."""
    if requested.strip() not in ("", "native"):
        words = re.findall(r"[^\s;,]+", requested)
        targets = [t for word in words for name in FAMILIES.get(word, [word]) for t in _parse(name)]
        if unknown := sorted({t.capability for t in targets} - set(known)):
            raise SystemExit(
                f"torch_sgemm: TORCH_CUDA_ARCH_LIST names {_dotted(unknown)}, "
                f"and this CUDA toolkit knows only {_dotted(known)}"
            )
    elif visible:
        targets = [t for capability in visible for t in _targets_for_gpu(capability, known)]
    else:
        targets = [
            t for name in DEFAULT_ARCHITECTURES for t in _parse(name) if t.capability in known
        ]
    if not targets:
        raise SystemExit(
            f"torch_sgemm: nothing to compile for; this CUDA toolkit knows {_dotted(known)}. "
            "Set TORCH_CUDA_ARCH_LIST to some of these, or use a toolkit that knows your GPU."
        )
    return sorted(set(targets))


def _targets_for_gpu(capability: int, known: Collection[int]) -> list[Target]:
    if capability in known:
        return _parse(_dotted([capability]))
    # The driver compiles PTX for a GPU that is newer than the toolkit.
    older = [candidate for candidate in known if candidate < capability]
    return [Target(max(older), is_ptx=True)] if older else []


def _parse(name: str) -> list[Target]:
    match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", name)
    if not match:
        raise SystemExit(
            f"torch_sgemm: TORCH_CUDA_ARCH_LIST holds {name!r}; it takes a list like '8.0+PTX;9.0a'"
        )
    capability = int(match[1] + match[2])
    # sm_90a runs on every GPU that sm_90 runs on, and only it has wgmma.
    binary = Target(capability, suffix="a" if capability == 90 else match[3])
    # PTX is there for later GPUs, which cannot load that of a suffixed target.
    return [binary, Target(capability, is_ptx=True)] if match[4] else [binary]


def _dotted(capabilities: Collection[int]) -> str:
    return ", ".join(f"{number // 10}.{number % 10}" for number in sorted(capabilities))
