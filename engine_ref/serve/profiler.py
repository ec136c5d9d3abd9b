"""Records a stretch of the core's steps with torch.profiler, and saves it as a Chrome trace."""

import gzip
import shutil
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

from engine_ref.errors import EngineError

if TYPE_CHECKING:
    from torch.profiler import profile


class Profiler:
    def __init__(self, folder: Path, on_gpu: bool = False) -> None:
        self._folder = folder
        self._on_gpu = on_gpu
        self._profile: profile | None = None

    @property
    def running(self) -> bool:
        return self._profile is not None

    def start(self) -> None:
        from torch.profiler import ProfilerActivity, profile

        if self.running:
            raise EngineError("The profiler is already running. POST /stop_profile first.")
        self._folder.mkdir(parents=True, exist_ok=True)
        # On a GPU, recording operators too would slow the host and widen the gaps being measured.
        activity = ProfilerActivity.CUDA if self._on_gpu else ProfilerActivity.CPU
        started = profile(activities=[activity])
        started.start()
        self._profile = started

    def stop(self) -> None:
        started, self._profile = self._profile, None
        if started is None:
            raise EngineError("The profiler is not running. POST /start_profile first.")
        started.stop()
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            plain, packed = Path(scratch, "trace"), Path(scratch, "packed")
            started.export_chrome_trace(str(plain))
            with plain.open("rb") as source, gzip.open(packed, "wb", compresslevel=1) as target:
                shutil.copyfileobj(source, target)
            # The only kind of name that TensorBoard's profiler plug-in looks for.
            packed.rename(self._folder / f"ref.{time.time_ns()}.pt.trace.json.gz")
