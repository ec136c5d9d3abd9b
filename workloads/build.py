"""Builds a workload's requests from the user's specification."""

import os
import random
from pathlib import Path

from msgspec.structs import replace

from tokendyno_errors import WorkloadError, suggest
from tokendyno_waits import waiting
from workloads.counting import TokenCounter
from workloads.credentials import replace_keys, stand_in, without_credentials
from workloads.fitting import fit, scale
from workloads.frozen import looks_frozen, thaw
from workloads.generate.corpus import with_natural_text
from workloads.generate.embedding_batches import batched
from workloads.generate.images import with_images
from workloads.generate.lengths import MAX_TOKENS, parse_lengths
from workloads.generate.mix import (
    MAX_REQUESTS,
    Mix,
    generate,
    looks_like_mix,
    output_lengths,
    read_mix,
)
from workloads.generate.presets import PRESETS
from workloads.readers.trace import Trace
from workloads.request import Request
from workloads.sessions import with_history, with_sessions, with_think_times
from workloads.spec import WorkloadSpec
from workloads.text import read_head
from workloads.workload import Workload

Source = Mix | Trace | Workload


@waiting("preparing the requests")
def build(
    spec: WorkloadSpec,
    count: int | None = None,
    context: int | None = None,
    seed: int = 0,
    tokenizer: Path | str | None = None,
) -> Workload:
    """Build exactly `count` requests, or all that the spec has, each within `context` tokens.

    The tokenizer is needed only to count the user's own text.
    """
    _check(spec, count)
    counter = TokenCounter(tokenizer)
    source = open_source(spec, counter)
    wanted = count or (source.size(spec.sessions) if isinstance(source, Mix) else None)
    drawn = _draw(source, spec, wanted and wanted * (spec.batch_size or 1), seed)
    drawn = _to_embed(drawn, spec) if spec.batch_size else _as_sessions(drawn, source, spec)
    requests, notes = _scaled(drawn, spec, counter), drawn.notes
    if limits := [limit for limit in (context, spec.context) if limit]:
        # A mix's longest request grows with the count, and every count must be scaled alike.
        longest = 0
        if isinstance(source, Mix) and spec.overflow == "scale":
            longest = round(_from_mix(source, spec, None, seed).longest_context * spec.scale)
        requests, note = fit(requests, min(limits), spec.overflow, counter, longest)
        notes += (note,) if note else ()
    if max(request.input_tokens for request in requests) > MAX_TOKENS:
        raise WorkloadError(f"{spec.title} has prompts of over {MAX_TOKENS:,} tokens.")
    requests = _with_content(requests, source, spec, counter, seed)
    workload = replace(
        drawn,
        requests=tuple(requests),
        temperature=drawn.temperature if spec.temperature is None else spec.temperature,
        ignore_eos=drawn.ignore_eos if spec.ignore_eos is None else spec.ignore_eos,
        notes=notes,
    )
    if count is None:
        return workload
    if count > len(requests):
        how = "unchanged" if spec.bodies == "verbatim" else "with fresh prefixes"
        note = f"It starts over, {how}, after every {len(requests):,} requests."
        workload = replace(workload, notes=(*notes, note))
    return workload.take(count)


def _check(spec: WorkloadSpec, count: int | None) -> None:
    if count is not None and not 1 <= count <= MAX_REQUESTS:
        raise WorkloadError(f"A workload has from 1 to {MAX_REQUESTS:,} requests, not {count:,}.")
    if (count or 1) * (spec.batch_size or 1) > MAX_REQUESTS:
        raise WorkloadError(f"A workload has at most {MAX_REQUESTS:,} inputs to embed.")
    generating = _given(spec, "output_len", "output_cap", "temperature", "ignore_eos")
    if spec.batch_size and (needless := generating or _given(spec, "sessions", "think_cap")):
        raise WorkloadError(f"Embeddings generate nothing, so leave out {needless}.")
    if generating and spec.bodies == "verbatim":
        raise WorkloadError(f"bodies=verbatim changes nothing in a body, so drop {generating}.")


def _given(spec: WorkloadSpec, *keys: str) -> str | None:
    return next((key for key in keys if getattr(spec, key) is not None), None)


def open_source(spec: WorkloadSpec, counter: TokenCounter) -> Source:
    """Open the preset of that name, or else the trace, mix or frozen workload in the file."""
    if spec.is_preset:
        return PRESETS[spec.name]
    path = Path(os.path.expanduser(spec.name))
    if not spec.name or not os.path.exists(path):
        if path.suffix and " " not in path.name:
            raise WorkloadError(f"There is no file {path}.")
        advice = suggest(path.name, PRESETS)
        if " " in path.name:
            advice = "Settings go after the name as key=value, as in 'mixed scale=0.5'."
        raise WorkloadError(f"{spec.name!r} is neither a preset nor a file. {advice}")
    if path.is_dir():
        return Trace(spec, counter)
    head = read_head(path, spec.encoding)
    if looks_frozen(head):
        return thaw(path)
    return read_mix(path) if looks_like_mix(path, head) else Trace(spec, counter)


def _draw(source: Source, spec: WorkloadSpec, count: int | None, seed: int) -> Workload:
    if not isinstance(source, Trace) and (unused := spec.trace_settings):
        raise WorkloadError(
            f"{unused[0]} applies only to a trace or a file of prompts, not to {spec.name}."
        )
    if isinstance(source, Mix):
        return _from_mix(source, spec, count, seed)
    if spec.input_len is not None:
        raise WorkloadError(f"{spec.name} has its own input lengths. Use scale= to change them.")
    if isinstance(source, Trace):
        workload = _from_trace(source, spec, count)
    else:
        workload = replace(source, name=spec.label or " ".join((source.name, *spec.settings)))
        if spec.label:
            note = f"Its requests are those frozen in {Path(spec.name).name}."
            workload = replace(workload, notes=tuple(dict.fromkeys((*source.notes, note))))
    return replace(workload, requests=_with_outputs(workload.requests, spec, seed))


def _from_mix(mix: Mix, spec: WorkloadSpec, count: int | None, seed: int) -> Workload:
    classes = []
    for each in mix.classes:
        inputs = parse_lengths(each.input_len if spec.input_len is None else spec.input_len)
        outputs = parse_lengths(each.output_len if spec.output_len is None else spec.output_len)
        outputs = outputs.capped(spec.output_cap or outputs.max)
        classes.append(replace(each, input_len=inputs, output_len=outputs))
    description = mix.description
    if spec.name == "fixed":
        answer = "to embed" if spec.batch_size else f"{classes[0].output_len} out"
        description = f"{classes[0].input_len} tokens in, {answer}."
    return Workload(
        name=spec.title,
        description=description,
        requests=tuple(generate(replace(mix, classes=tuple(classes)), count or mix.requests, seed)),
        temperature=mix.temperature,
        ignore_eos=mix.ignore_eos,
    )


def _from_trace(trace: Trace, spec: WorkloadSpec, count: int | None) -> Workload:
    # Scaling and dropping depend on the whole window, however few requests are sent.
    limit = count if count and spec.overflow in ("refuse", "clip") else MAX_REQUESTS + 1
    requests = trace.select(limit)
    if count is None and len(requests) > MAX_REQUESTS:
        raise WorkloadError(
            f"{spec.name} has over {MAX_REQUESTS:,} requests. Choose a part with --requests, "
            "or by adding a window such as window=0-10m after its name."
        )
    cleaned, key_notes = without_credentials(requests)
    bodies = [request.body for request in cleaned if request.body]
    return Workload(
        name=spec.title,
        description=f"{trace.format.name}.",
        requests=cleaned,
        temperature=None if bodies else 0.0,
        ignore_eos=sum(body.open_ended for body in bodies) < len(cleaned),
        notes=(*(replace_keys(note, stand_in) for note in trace.notes), *key_notes),
    )


def _with_outputs(
    requests: tuple[Request, ...], spec: WorkloadSpec, seed: int
) -> tuple[Request, ...]:
    if spec.output_len is None and spec.output_cap is None:
        return requests
    lengths = [request.output_tokens for request in requests]
    if spec.output_len is not None:
        lengths = output_lengths(spec.output_len, len(requests), random.Random(seed))
    return tuple(
        _with_output(request, min(length, spec.output_cap or length))
        for request, length in zip(requests, lengths, strict=True)
    )


def _with_output(request: Request, output_tokens: int) -> Request:
    if request.inputs:
        return request
    body = request.body and replace(request.body, unlimited=False)
    return replace(request, output_tokens=output_tokens, body=body)


def _as_sessions(workload: Workload, source: Source, spec: WorkloadSpec) -> Workload:
    """Apply the session settings. A mix's pauses scale too, or a scaled run would mostly wait."""
    if spec.history:
        workload = with_history(workload)
    if spec.sessions:
        workload = with_sessions(workload, spec.sessions)
    return with_think_times(workload, spec.scale if isinstance(source, Mix) else 1, spec.think_cap)


def _to_embed(workload: Workload, spec: WorkloadSpec) -> Workload:
    """Remove the outputs. This precedes fitting, because an input may fill the whole context."""
    notes = workload.notes
    if spec.name != "fixed" and workload.output_tokens:
        notes += ("Only its prompts are embedded: it has no answers, turns or shared prefixes.",)
    requests = tuple(replace(request, output_tokens=0) for request in workload.requests)
    return replace(workload, requests=requests, ignore_eos=False, notes=notes)


def _with_content(
    requests: list[Request], source: Source, spec: WorkloadSpec, counter: TokenCounter, seed: int
) -> list[Request]:
    """Add natural text or images to requests whose lengths are final, or batch them to embed."""
    mix = source if isinstance(source, Mix) else PRESETS["fixed"]
    if mix.natural_text:
        requests = with_natural_text(requests, counter)
    if mix.images is not None or _given(spec, "images", "image_size"):
        counts = next(each for each in (spec.images, mix.images, 1) if each is not None)
        sizes = mix.image_size if spec.image_size is None else spec.image_size
        requests = with_images(requests, counts, sizes, seed)
    return batched(requests, spec.batch_size) if spec.batch_size else requests


def _scaled(workload: Workload, spec: WorkloadSpec, counter: TokenCounter) -> list[Request]:
    if spec.scale == 1:
        return list(workload.requests)
    if spec.scale > 1 and workload.has_own_text:
        raise WorkloadError(f"{spec.name} holds real prompts, which scale can only shorten.")
    return [scale(request, spec.scale, counter) for request in workload.requests]
