"""Names the files of a run folder, and writes and reads results.json."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from harness.keys import json_without_keys
from harness.results.migrations import completed_from_plan, with_command, with_other_models
from harness.results.run import FORMAT, Results
from tokendyno_errors import WRITE_FAILURES, UsageError, WriteError

RESULTS = "results.json"
PLAN = "plan.toml"

Stored = TypeVar("Stored")


class ResultsError(UsageError):
    """A run folder is missing, damaged or newer than this program."""


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turn a failed write into a message that names the folder and says what to do."""
    try:
        yield
    except OSError as error:
        if not (advice := WRITE_FAILURES.get(error.errno or 0)):
            raise
        raise WriteError(f"Cannot write in {folder}: {error.strerror}. {advice}") from error


def write_atomically(path: Path, data: bytes) -> None:
    """Replace a file in one step, so that it is never half written. Keys are removed from data."""
    if path.suffix in (".json", ".toml"):
        data = json_without_keys(data.decode(errors="replace")).encode(errors="replace")
    partial = path.with_name(f".{path.name}.partial")
    try:
        with writing_to(path.parent):
            partial.write_bytes(data)
            os.replace(partial, path)
    except WriteError:
        partial.unlink(missing_ok=True)
        raise


def save_results(folder: Path, results: Results) -> None:
    write_atomically(folder / RESULTS, msgspec.json.encode(results) + b"\n")


def load_results(path: Path | str) -> Results:
    """Read a run, given its folder or its results.json."""
    file = Path(path) / RESULTS if Path(path).is_dir() else Path(path)
    document = _document(file)
    version = document.get("format") if isinstance(document, dict) else None
    if isinstance(document, dict) and "predictions" in document:
        raise ResultsError(f"{file} holds predictions. Only a measured run can be used here.")
    if not isinstance(version, int):
        _refuse_vllm_result(file)
        raise ResultsError(f"{file} is not a tokendyno results file: it has no format number.")
    if version > FORMAT:
        raise ResultsError(
            f"{file} is in format {version}, and this tokendyno reads up to format {FORMAT}. "
            "Upgrade tokendyno."
        )
    try:
        results = msgspec.convert(document, Results)
    except msgspec.ValidationError as error:
        raise ResultsError(f"{file} is damaged: {error}.") from error
    if "made_by" not in document:
        results = with_command(results)
    if any("same_model" not in check for check in document.get("agreement", ())):
        results = with_other_models(results)
    earlier = "complete" not in document and file.name == RESULTS
    return completed_from_plan(results, file.with_name(PLAN)) if earlier else results


def is_of_first_release(folder: Path) -> bool:
    return "complete" not in _document(folder / RESULTS)


def frozen_file(folder: Path, workload_hash: str) -> Path:
    return folder / "workloads" / f"{workload_hash}.jsonl.gz"


def _document(file: Path) -> Any:
    try:
        data = file.read_bytes()
    except OSError as error:
        raise ResultsError(f"Cannot read {file}: {error.strerror}. {_advice(file)}") from error
    try:
        return msgspec.json.decode(data.decode(json.detect_encoding(data)))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        _refuse_vllm_result(file)
        raise ResultsError(
            f"{file} is cut short or is not JSON ({error}). Copy it again, or rerun."
        ) from error


def is_vllm_result(text: str) -> bool:
    return bool(re.search(r'"output_throughput"\s*:', text))


def _refuse_vllm_result(file: Path) -> None:
    data = file.read_bytes()
    if is_vllm_result(data.decode(json.detect_encoding(data), errors="replace")):
        raise ResultsError(
            f"{file} is in the format of `vllm bench serve`, which does not say what was sent. "
            "`tokendyno report` and `tokendyno compare` read it."
        )


def engine_files(folder: Path, suffix: str, kind: type[Stored]) -> Iterator[Stored]:
    """Read each engine's file with this suffix, skipping any that is damaged."""
    for path in sorted(folder.glob(f"engines/*{suffix}")):
        with suppress(OSError, msgspec.DecodeError):
            yield msgspec.json.decode(path.read_bytes(), type=kind)


def _advice(missing: Path) -> str:
    """Suggest the latest run when given its parent folder."""
    inside = missing.parent.glob(f"*/{RESULTS}") if missing.name == RESULTS else ()
    if latest := max(inside, key=os.path.getmtime, default=None):
        return f"Give one of the runs in it, such as the latest: {latest.parent}"
    return "Give a folder that `tokendyno bench` wrote."
