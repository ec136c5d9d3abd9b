"""Saves and loads a frozen workload: a JSON header line, then one line per request."""

import gzip
from pathlib import Path

import msgspec

from tokendyno_errors import WorkloadError
from workloads.request import Request
from workloads.text import open_text, read_head
from workloads.workload import Workload

FORMAT = 1
MARK = "tokendyno_workload"


class _Version(msgspec.Struct):
    format: int = msgspec.field(name=MARK)


class _Header(_Version):
    name: str
    description: str
    hash: str
    requests: int
    temperature: float | None
    ignore_eos: bool
    notes: tuple[str, ...]


def looks_frozen(head: str) -> bool:
    return f'"{MARK}":' in head


def freeze(workload: Workload, path: Path, *, replace_other: bool = True) -> None:
    """Write the file whole or not at all, gzipped if its name ends in .gz."""
    if not replace_other and path.exists() and (head := read_head(path)) and not looks_frozen(head):
        raise WorkloadError(f"{path} exists and is not a frozen workload. Choose another name.")
    header = _Header(
        format=FORMAT,
        name=workload.name,
        description=workload.description,
        hash=workload.hash,
        requests=len(workload.requests),
        temperature=workload.temperature,
        ignore_eos=workload.ignore_eos,
        notes=workload.notes,
    )
    data = msgspec.json.Encoder().encode_lines([header, *workload.requests])
    draft = path.parent / f".{path.name}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.touch(0o600 if workload.has_own_text else 0o666)
        draft.write_bytes(gzip.compress(data, mtime=0) if path.suffix == ".gz" else data)
        draft.replace(path)
    except OSError as error:
        if draft.is_file():
            draft.unlink()
        raise WorkloadError(f"Cannot write {path}: {error.strerror}.") from error


def thaw(path: Path) -> Workload:
    """Load a frozen workload, and check its requests against its hash."""
    with open_text(path) as file:
        lines = (line for line in file if line.strip())
        try:
            first = next(lines, "")
            if (version := msgspec.json.decode(first, type=_Version).format) > FORMAT:
                raise WorkloadError(
                    f"{path} is a frozen workload of format {version}, and this tokendyno "
                    f"reads format {FORMAT}. Upgrade tokendyno."
                )
            header = msgspec.json.decode(first, type=_Header)
            requests = tuple(map(msgspec.json.Decoder(Request).decode, lines))
        except msgspec.DecodeError as error:
            raise WorkloadError(f"{path} is a damaged frozen workload: {error}.") from error
    workload = Workload(
        name=header.name,
        description=header.description,
        requests=requests,
        temperature=header.temperature,
        ignore_eos=header.ignore_eos,
        notes=header.notes,
    )
    if not requests or workload.hash != header.hash:
        raise WorkloadError(
            f"{path} was cut off or edited after it was frozen: its {len(requests):,} requests, "
            f"of {header.requests:,}, do not match its hash. Freeze it again from its source."
        )
    return workload
