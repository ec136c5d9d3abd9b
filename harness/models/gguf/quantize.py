"""Makes quantised GGUF files with llama.cpp's llama-quantize, and caches them."""

import hashlib
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from harness.models.staging import make_once
from harness.paths import cache_dir
from tokendyno_errors import CheckpointError

PROGRAM = "llama-quantize"
LOG_LINES = 3


def find_quantiser(server: str, path: str | None) -> str:
    """Find llama-quantize beside this server, then on PATH, or return its bare name."""
    found = shutil.which(server, path=path)
    beside = found and shutil.which(PROGRAM, path=Path(found).resolve().parent)
    return beside or shutil.which(PROGRAM, path=path) or PROGRAM


def quantise_refusal(program: str, scheme: str, target: Path) -> str | None:
    if not scheme.isidentifier():
        return f"{scheme!r} is not a type of GGUF file, such as Q8_0 or Q4_K_M."
    if not target.exists() and not shutil.which(program):
        return f"{PROGRAM}, which comes with llama.cpp, is not on PATH."
    return None


def quantised_path(source: Path, scheme: str) -> Path:
    """Return the result's cache path, which changes when a user's source file changes."""
    folder = cache_dir() / "gguf"
    if source.parent == folder:
        return folder / f"{source.stem}-{scheme}.gguf"
    status = source.stat()
    stamp = repr((str(source), status.st_size, status.st_mtime_ns))
    digest = hashlib.sha256(stamp.encode()).hexdigest()[:12]
    return folder / f"{source.stem[:80]}-{digest}-{scheme}.gguf"


def quantise(program: str, source: Callable[[], Path], scheme: str, target: Path) -> Path:
    """Return `target`, writing it if needed. `source` may be slow, so it is called only then."""
    if target.exists():
        return target
    original = source()

    def write(path: Path) -> None:
        done = subprocess.run(
            [program, original, path, scheme],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if done.returncode:
            ending = " ".join(done.stdout.strip().splitlines()[-LOG_LINES:])
            raise CheckpointError(f"{PROGRAM} could not make {scheme} of {original}: {ending}")

    doing = f"quantising to {scheme} with {PROGRAM}"
    return make_once(target, write, original.stat().st_size // 2, doing, size_is_known=False)
