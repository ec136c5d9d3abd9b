"""Builds our CUPTI library, and converts what it records to a trace in PyTorch's format.

The library records a CUDA program that has no profiling route.
"""

import ctypes
import gzip
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from harness.paths import cache_dir
from harness.telemetry.processes import LIBRARY_STEM
from tokendyno_errors import ProfileError

SOURCE = Path(__file__).with_name("cupti_trace.c")
BUILD_TIMEOUT_S = 120
MAX_DROPPED_SHARE = 0.01
COPY_KINDS = {"1": "HtoD", "2": "DtoH", "8": "DtoD", "9": "HtoH", "10": "PtoP"}

Event = dict[str, Any]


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


def recorded_window_ns(files: Sequence[Path]) -> tuple[int, int]:
    """Return the recording's start and end on the monotonic clock, or raise CUPTI's errors."""
    notes: dict[str, list[str]] = {"began": [], "ended": [], "error": [], "dropped": []}
    kernels = 0
    for kind, *fields in _lines(files):
        kernels += kind == "kernel"
        if kind in notes:
            notes[kind].append(fields[0])
    if notes["error"] and not kernels:
        raise ProfileError(
            f"CUPTI refused to record: {notes['error'][0]}. It must be as new as the driver, and "
            "no other profiler may be attached."
        )
    if not kernels:
        raise ProfileError("CUPTI recorded no kernels: the engine did its work without the GPU.")
    if (dropped := sum(map(int, notes["dropped"]))) > MAX_DROPPED_SHARE * kernels:
        raise ProfileError(f"CUPTI dropped {dropped:,} records. Profile a shorter window.")
    return min(map(int, notes["began"])), max(map(int, notes["ended"]))


def write_trace(files: Sequence[Path], path: Path, device_name: str | None) -> None:
    spans = [fields for fields in _lines(files) if _is_whole_span(fields)]
    base_ns = min((int(fields[1]) for fields in spans), default=0)
    streams = sorted({(int(fields[3]), int(fields[4])) for fields in spans})
    devices = sorted({device for device, _ in streams})
    labels = [_label("process_name", device, 0, f"GPU {device}") for device in devices]
    labels += [_label("thread_name", *stream, f"stream {stream[1]}") for stream in streams]
    trace = {
        "schemaVersion": 1,
        "deviceProperties": [{"id": device, "name": device_name or ""} for device in devices],
        "baseTimeNanoseconds": base_ns,
        "traceEvents": labels + [_event(fields, base_ns) for fields in spans],
    }
    path.write_bytes(gzip.compress(msgspec.json.encode(trace), compresslevel=3))


def _lines(files: Sequence[Path]) -> Iterator[list[str]]:
    for file in files:
        with file.open(errors="replace") as lines:
            yield from (line.rstrip("\n").split("\t") for line in lines)


def _is_whole_span(fields: list[str]) -> bool:
    """Say whether a line is a timed span. A kernel still running at the end has no times."""
    return fields[0] in ("kernel", "memcpy", "memset") and 0 < int(fields[1]) <= int(fields[2])


def _label(kind: str, device: int, stream: int, name: str) -> Event:
    return {"ph": "M", "name": kind, "pid": device, "tid": stream, "ts": 0, "args": {"name": name}}


def _event(fields: list[str], base_ns: int) -> Event:
    kind, rest = fields[0], fields[7:]
    start_ns, end_ns, device, stream, correlation, graph = map(int, fields[1:7])
    details: Event = {"device": device, "stream": stream, "correlation": correlation}
    details["graph id"] = graph
    if kind == "kernel":
        category, name = "kernel", _demangled(rest[2])
        details["grid"], details["block"] = ([*map(int, size.split(","))] for size in rest[:2])
    else:
        category, details["bytes"] = f"gpu_{kind}", int(rest[0])
        name = f"Memcpy {COPY_KINDS.get(rest[1], '')}".strip() if kind == "memcpy" else "Memset"
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": device,
        "tid": stream,
        "ts": (start_ns - base_ns) / 1000,
        "dur": (end_ns - start_ns) / 1000,
        "args": details,
    }


@cache
def _demangled(name: str) -> str:
    """Demangle a C++ name if libstdc++ is there. A mangled name can still be classified."""
    if not name.startswith("_Z"):
        return name
    try:
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except (OSError, AttributeError):
        return name
    demangle.restype = ctypes.c_void_p
    if not (address := demangle(name.encode(), None, None, None)):
        return name
    readable = ctypes.string_at(address).decode(errors="replace")
    ctypes.CDLL(None).free(ctypes.c_void_p(address))
    return readable
