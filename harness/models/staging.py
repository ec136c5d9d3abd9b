"""Creates a cached file or folder atomically, in one process at a time."""

import fcntl
import shutil
from collections.abc import Callable
from pathlib import Path

from tokendyno_errors import CheckpointError
from tokendyno_waits import bytes_so_far, waiting


def make_once(
    target: Path,
    write: Callable[[Path], None],
    size_bytes: int = 0,
    doing: str = "",
    size_is_known: bool = True,
) -> Path:
    """Unless `target` exists, have `write` fill a path beside it, then move that into place."""
    if target.exists():
        return target
    staging = target.with_name(f".{target.name}.staging")

    def written() -> str:
        done_bytes = sum(file.stat().st_size for file in staging.rglob("*") if file.is_file())
        return bytes_so_far(done_bytes, size_bytes if size_is_known else None) if done_bytes else ""

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            waiting(doing or f"writing {target.name}", written),
            target.with_name(f".{target.name}.lock").open("w") as lock,
        ):
            fcntl.flock(lock, fcntl.LOCK_EX)
            if target.exists():  # Another process made it while we waited for the lock.
                return target
            shutil.rmtree(staging, ignore_errors=True)  # Left by a process that was killed.
            _require_space(target.parent, size_bytes)
            staging.mkdir()
            try:
                write(staging / target.name)
                (staging / target.name).rename(target)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    except OSError as error:
        raise CheckpointError(f"Cannot write {target}: {error.strerror or error}.") from error
    return target


def _require_space(folder: Path, size_bytes: int) -> None:
    free_bytes = shutil.disk_usage(folder).free
    if size_bytes > free_bytes:
        raise CheckpointError(
            f"The weights take {size_bytes / 1e9:.1f} GB, and {folder} has {free_bytes / 1e9:.1f} "
            "GB free. Make room, or set TOKENDYNO_CACHE to a folder on a larger disk."
        )
