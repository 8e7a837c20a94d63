"""What the build needs and no installer can bring. Run as a script, it checks the compiler."""

import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

OLDEST_TORCH = "2.11"
TORCH = f"torch>={OLDEST_TORCH}"


def check_compiler() -> None:
    chosen = shlex.split(os.environ.get("CXX", ""))
    if chosen and not shutil.which(chosen[0]):
        raise SystemExit(f"torch_sgemm: CXX names {chosen[0]}, and there is no such program")
    if not chosen and not shutil.which("g++"):
        raise SystemExit(
            "torch_sgemm: the build needs g++, and there is none on the PATH. Install it with "
            "`apt install g++` (Debian, Ubuntu) or `dnf install gcc-c++` (Fedora, RHEL)."
        )
    header = Path(sysconfig.get_path("include"), "Python.h")
    if not header.exists():
        python = "python{}.{}".format(*sys.version_info)
        raise SystemExit(
            f"torch_sgemm: the build needs Python's headers, and {header} is missing. Install them "
            f"with `apt install {python}-dev` (Debian, Ubuntu) or `dnf install {python}-devel` "
            "(Fedora, RHEL)."
        )


if __name__ == "__main__":
    check_compiler()
