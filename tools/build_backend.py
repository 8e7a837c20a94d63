"""setuptools' build backend, made to compile against the target environment's own torch.

An extension loads only into the torch that it was compiled against, and build isolation hides that
torch. So this backend finds it again, and asks the installer only for what is still missing. With
torch, setuptools, ninja and nvcc present, that is nothing, and the build needs no network.
"""

import importlib.metadata
import importlib.util
import shutil
from collections.abc import Callable
from typing import Any

import cuda_toolkit
import prerequisites
import target_environment

OLDEST_SETUPTOOLS = 77


def get_requires_for_build_sdist(config_settings: Any = None) -> list[str]:
    target_environment.reveal()
    try:
        if int(importlib.metadata.version("setuptools").split(".")[0]) >= OLDEST_SETUPTOOLS:
            return []
    except importlib.metadata.PackageNotFoundError:
        pass
    return [f"setuptools>={OLDEST_SETUPTOOLS}"]


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    prerequisites.check_compiler()  # before gigabytes are downloaded in vain
    missing = get_requires_for_build_sdist()
    if not shutil.which("ninja"):
        missing.append("ninja")
    if not importlib.util.find_spec("torch"):
        # The torch that comes pins the wheels' version, so it must be chosen first: else pip takes
        # the newest wheels, and hunts for a torch that allows them. pip starts with any `==`.
        wheels = [cuda_toolkit.WHEELS] if cuda_toolkit.are_kernels_wanted() else []
        return [
            *missing,
            target_environment.requested_torch() or f"{prerequisites.TORCH},==2.*",
            *wheels,
        ]
    import torch

    return missing + cuda_toolkit.missing_wheels(torch.version.cuda)


def _setuptools_hook(name: str) -> Callable[..., str]:
    def hook(*arguments: Any, **keywords: Any) -> str:
        target_environment.reveal()
        from setuptools import build_meta

        return str(getattr(build_meta, name)(*arguments, **keywords))

    return hook


get_requires_for_build_editable = get_requires_for_build_wheel
prepare_metadata_for_build_wheel = _setuptools_hook("prepare_metadata_for_build_wheel")
prepare_metadata_for_build_editable = _setuptools_hook("prepare_metadata_for_build_editable")
build_sdist = _setuptools_hook("build_sdist")
build_wheel = _setuptools_hook("build_wheel")
build_editable = _setuptools_hook("build_editable")

if __name__ == "__main__":
    print(*get_requires_for_build_wheel(), sep="\n")
