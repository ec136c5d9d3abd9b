"""Builds our CUPTI library, which records a CUDA program that has no profiling route."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from harness.paths import cache_dir
from harness.telemetry.processes import LIBRARY_STEM
from tokendyno_errors import ProfileError

SOURCE = Path(__file__).with_name("cupti_trace.c")
BUILD_TIMEOUT_S = 120


class Cupti(Struct, frozen=True):
    includes: tuple[Path, ...]
    library: Path


def injection_environment(folder: Path) -> dict[str, str]:
    """Return the variables that make a CUDA program load the library and watch this folder."""
    return {
        "CUDA_INJECTION64_PATH": str(built_library()),
        "TOKENDYNO_CUPTI_DIR": str(folder.absolute()),
    }


def built_library() -> Path:
    """Return the library's path. On first use, build it with the first CUPTI that works."""
    failure = ProfileError(
        "Profiling this engine needs CUPTI, and none was found. Set CUDA_HOME to a CUDA toolkit, "
        "or: pip install nvidia-cuda-cupti nvidia-cuda-runtime."
    )
    for cupti in find_cupti():
        identity = SOURCE.read_bytes() + repr(cupti).encode()
        path = cache_dir() / f"{LIBRARY_STEM}-{hashlib.sha256(identity).hexdigest()[:16]}.so"
        try:
            if not path.exists():
                build(cupti, path)
            return path
        except ProfileError as error:
            failure = error
    raise failure


def find_cupti() -> Iterator[Cupti]:
    for root, cuda_include in _places():
        libraries = sorted(root.glob("lib*/libcupti.so.*"))
        headers = (root / "include/cupti_activity.h", cuda_include / "cuda.h")
        if libraries and all(header.exists() for header in headers):
            yield Cupti((root / "include", cuda_include), libraries[0])


def build(cupti: Cupti, path: Path) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        # CUPTI's headers include this one and use nothing of it. The real one needs headers
        # that come only with nvcc, and so not with torch.
        Path(scratch, "builtin_types.h").touch()
        built = Path(scratch, path.name)
        command = [
            *_compiler(),
            *("-O2", "-shared", "-fPIC", "-pthread", "-o", str(built), str(SOURCE)),
            *(f"-I{folder}" for folder in (scratch, *cupti.includes)),
            str(cupti.library),
            # RPATH comes before the program's LD_LIBRARY_PATH, which may hold another CUPTI.
            "-Wl,--disable-new-dtags",
            *("-Xlinker", "-rpath", "-Xlinker", str(cupti.library.parent)),
            "-Wl,-z,nodelete",  # Its thread must outlive a dlclose.
        ]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=BUILD_TIMEOUT_S)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise ProfileError(f"The CUPTI library did not build: {error}") from None
        if done.returncode:
            raise ProfileError(f"The CUPTI library did not build:\n{done.stderr[-1000:].strip()}")
        built.replace(path)


def _places() -> Iterator[tuple[Path, Path]]:
    """Yield the folders that may hold CUPTI, each with the folder for its cuda.h."""
    if cuda_home := os.environ.get("CUDA_HOME"):
        yield from _in_toolkit(Path(cuda_home))
    for nvidia in (Path(entry, "nvidia").absolute() for entry in sys.path):
        for shared in sorted(nvidia.glob("cu[0-9]*"), reverse=True):  # Wheels since CUDA 13.
            yield shared, shared / "include"
        yield nvidia / "cuda_cupti", nvidia / "cuda_runtime/include"
    for toolkit in sorted(Path("/usr/local").glob("cuda*")):
        yield from _in_toolkit(toolkit)


def _in_toolkit(toolkit: Path) -> Iterator[tuple[Path, Path]]:
    yield toolkit / "extras/CUPTI", toolkit / "include"
    yield toolkit, toolkit / "include"


def _compiler() -> list[str]:
    if given := shlex.split(os.environ.get("CC", "")):
        return given
    for name in ("cc", "gcc", "clang"):
        if path := shutil.which(name):
            return [path]
    raise ProfileError("Profiling this engine needs a C compiler. Install gcc, or set CC.")
