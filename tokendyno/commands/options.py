"""Defines the options that commands share. Each field of RunOptions stands for a key of a plan."""

import functools
import inspect
import json
import os
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from harness.protocols.registry import DEFAULT_ENDPOINT, PROTOCOLS
from tokendyno_errors import UsageError

if TYPE_CHECKING:
    from harness.run.destination import Invocation


def under(heading: str) -> Callable[..., Any]:
    """Return a function that makes options which `--help` lists under this heading."""

    def option(name: str, metavar: str | None, text: str) -> Any:
        return typer.Option(
            name, metavar=metavar, help=text, rich_help_panel=heading, show_default=False
        )

    return option


_engines, _work, _load, _checks, _run = map(under, ("Engines", "Workload", "Load", "Checks", "Run"))

Command = Callable[..., None]
Text = str | None
Texts = list[str] | None

AllowDifferent = Annotated[
    Texts,
    typer.Option(
        "--allow-different",
        metavar="WHAT",
        help="Compare though these differ: model, precision, hardware, requests, slo, or all.",
        show_default=False,
    ),
]
SummaryOption = Annotated[
    bool | None,
    under("Report")(
        "--summary/--full",
        None,
        "One screen, or the whole report. Default: one screen in a terminal, and the whole in "
        "other formats.",
    ),
]


class RunFormat(StrEnum):
    TERMINAL = "terminal"
    MARKDOWN = "markdown"
    HTML = "html"
    CSV = "csv"
    JSON = "json"
    VLLM = "vllm"


class HistoryFormat(StrEnum):
    TERMINAL = "terminal"
    MARKDOWN = "markdown"
    HTML = "html"
    CSV = "csv"
    JSON = "json"


_FORMAT = typer.Option(
    "--format",
    case_sensitive=False,
    help="By default the terminal's, or the one that the output file's suffix names.",
)
RunFormatOption = Annotated[RunFormat | None, _FORMAT]
HistoryFormatOption = Annotated[HistoryFormat | None, _FORMAT]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
OutputOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Write here. Markdown's charts go into a folder beside it."),
]


@dataclass(frozen=True)
class RunOptions:
    plan_file: Annotated[
        Path | None,
        typer.Argument(metavar="PLAN.toml", help="A plan. Flags override it.", show_default=False),
    ] = None

    engines: Annotated[
        Texts,
        _engines(
            "--engine",
            "SPEC",
            "[label=]KIND [its own flags], [label=]URL, or a label in the plan. Give it once for "
            "each engine. KIND is ref, vllm, llamacpp, ollama, transformers, sglang or a plug-in.",
        ),
    ] = None
    model: Annotated[Text, _engines("--model", "M", "A Hub id, a folder or synthetic:NAME.")] = None
    revision: Annotated[
        Text, _engines("--revision", "REV", "A Hub model's branch, tag or commit.")
    ] = None
    dtype: Annotated[Text, _engines("--dtype", "D", "auto, float32, float16 or bfloat16.")] = None
    quant: Annotated[
        Texts,
        _engines(
            "--quant",
            "SCHEME,SCHEME",
            "Add a variant of each engine for each scheme that it can take: Q8_0, Q4_K_M, fp8, "
            "kv-q4_0, kv-fp8, or two joined by +.",
        ),
    ] = None
    slots: Annotated[
        int | None, _engines("--slots", "N", "The batch limit. Default: the highest concurrency.")
    ] = None
    kv_cache_gb: Annotated[
        float | None, _engines("--kv-cache-gb", "GB", "KV memory. Default: what the load needs.")
    ] = None
    prefix_cache: Annotated[
        bool | None,
        _engines("--prefix-cache/--no-prefix-cache", None, "Reuse cached prefixes. Default: on."),
    ] = None
    accept_length: Annotated[
        float | None,
        _engines(
            "--accept-length",
            "L",
            "Make engines that speculate give L tokens per step, whatever they draft. "
            "Their output is then not the model's.",
        ),
    ] = None
    tokenizer: Annotated[
        Text, _engines("--tokenizer", "M", "The model whose tokenizer a running server uses.")
    ] = None
    api_key_env: Annotated[
        Text, _engines("--api-key-env", "VAR", "The variable that holds the API key.")
    ] = None
    headers: Annotated[
        Texts, _engines("--header", "NAME:VALUE", "An HTTP header. Write a secret as ${VAR}.")
    ] = None

    workloads: Annotated[
        Texts,
        _work(
            "--workload",
            "NAME|FILE",
            "A preset, a trace or a log of request bodies, with any settings:"
            " 'high-variance output_cap=32'. "
            "`tokendyno workload` lists the presets. Give it once for each workload.",
        ),
    ] = None
    input_len: Annotated[Text, _work("--input-len", "N|A-B", "Tokens in each prompt.")] = None
    output_len: Annotated[Text, _work("--output-len", "N|A-B", "Tokens in each answer.")] = None
    window: Annotated[Text, _work("--window", "A-B", "The part of a trace: 10m-15m.")] = None
    speedup: Annotated[float | None, _work("--speedup", "X", "Replay this much faster.")] = None
    context: Annotated[
        int | None, _work("--context", "N", "The longest request. Default: the model's context.")
    ] = None
    overflow: Annotated[
        Text, _work("--overflow", "POLICY", "For longer requests: refuse, clip, scale or drop.")
    ] = None
    endpoint: Annotated[
        Text, _work("--endpoint", "E", f"{', '.join(PROTOCOLS)}. Default: {DEFAULT_ENDPOINT}.")
    ] = None
    batch_size: Annotated[
        Text, _work("--batch-size", "N,N", "Inputs in each request for embeddings. Default: 1.")
    ] = None
    body: Annotated[Text, _work("--body", "JSON", "More fields for every request.")] = None

    concurrency: Annotated[
        Text,
        _load("--concurrency", "N,N", "A closed loop: this many requests, or sessions, at once."),
    ] = None
    rate: Annotated[Text, _load("--rate", "R,R", "An open loop: requests per second.")] = None
    replay: Annotated[bool, _load("--replay", None, "Follow the trace's own timestamps.")] = False
    arrival: Annotated[
        Text, _load("--arrival", "KIND", "At a rate: poisson (the default), constant or gamma.")
    ] = None
    burstiness: Annotated[
        float | None, _load("--burstiness", "K", "The gamma shape: under 1 is burstier.")
    ] = None
    requests: Annotated[int | None, _load("--requests", "N", "Requests in each cell.")] = None
    requests_per_stream: Annotated[
        int | None, _load("--requests-per-stream", "N", "Requests in each cell, per stream.")
    ] = None
    duration: Annotated[Text, _load("--duration", "S", "Seconds of load in each cell.")] = None
    warmup: Annotated[
        int | None,
        _load("--warmup", "N", "Untimed requests before each cell. Default: one short round."),
    ] = None
    timeout: Annotated[
        Text, _load("--timeout", "S", "Seconds to allow a request. Default: 600.")
    ] = None
    cancel: Annotated[Text, _load("--cancel", "SHARE", "Requests that hang up midway: 5%.")] = None
    slo: Annotated[
        Text, _load("--slo", "LIMITS", "Such as ttft.p99=500ms,tpot.p99=50ms. Gives goodput.")
    ] = None
    workers: Annotated[
        int | None, _load("--workers", "N", "Client processes. Default: as many as it needs.")
    ] = None
    ray: Annotated[Text, _load("--ray", "ADDRESS", "Send the load from this Ray cluster.")] = None

    repeats: Annotated[
        int | None, _run("--repeats", "R", "Cells at each load. Default: 3, and 5 in a gate.")
    ] = None
    seed: Annotated[int | None, _run("--seed", "N", "The seed of lengths and arrivals.")] = None
    agreement: Annotated[
        bool | None,
        _checks("--agreement/--no-agreement", None, "Compare the engines' answers. Default: on."),
    ] = None
    fidelity: Annotated[
        bool | None,
        _checks(
            "--fidelity/--no-fidelity",
            None,
            "KL and top-1 agreement on real text. Default: if the engines differ in precision.",
        ),
    ] = None
    reference: Annotated[
        Text,
        _checks(
            "--reference",
            "LABEL",
            "Measure fidelity against this engine. Default: the most precise.",
        ),
    ] = None
    telemetry: Annotated[
        bool | None,
        _checks("--telemetry/--no-telemetry", None, "Counters and ceilings. Default: on."),
    ] = None
    gpu_price: Annotated[
        float | None, _run("--gpu-price", "PRICE", "Price per GPU-hour, for the cost of tokens.")
    ] = None
    tags: Annotated[
        Texts, _run("--tag", "KEY=VALUE", "Store this in the results, such as commit=abc123.")
    ] = None
    out: Annotated[
        Path | None, _run("--out", "DIR", "The run folder. Default: a new one in runs/.")
    ] = None
    resume: Annotated[
        bool, _run("--resume", None, "Measure only what --out, or the latest run, lacks.")
    ] = False
    summary: SummaryOption = None

    @functools.cached_property
    def asked(self) -> "Invocation":
        from harness.run.destination import Invocation

        return Invocation(self.plan_file, self.flags(), self.out, self.resume)

    def flags(self) -> dict[str, Any]:
        """Return the options that were given, as the keys of a plan."""
        given = asdict(self) | {"replay": self.replay or None}
        given |= dict.fromkeys(("plan_file", "out", "resume", "summary"))
        if self.headers:
            given["headers"] = dict(map(_header, self.headers))
        if self.tags:
            given["tags"] = _tags(self.tags)
        if self.body is not None:
            given["body"] = _body(self.body)
        return {key: value for key, value in given.items() if value not in (None, [])}


def with_run_options(command: Command, without: Collection[str] = ()) -> Command:
    """Show typer the fields of RunOptions in place of the command's first parameter."""
    shared = [p for p in inspect.signature(RunOptions).parameters.values() if p.name not in without]
    own = list(inspect.signature(command).parameters.values())[1:]
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *shared)]

    @functools.wraps(command)
    def gather(**values: Any) -> None:
        options = RunOptions(**{each.name: values.pop(each.name) for each in shared})
        refuse_model_as_plan(options.plan_file)
        command(options, **values)

    gather.__annotations__ = {each.name: each.annotation for each in parameters}
    gather.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return gather


def with_run_options_but(*names: str) -> Callable[[Command], Command]:
    return functools.partial(with_run_options, without=names)


def refuse_model_as_plan(file: Path | None) -> None:
    """Catch a model given in place of the plan file, which is where `serve` and `fit` take it."""
    if file and file.suffix.lower() != ".toml" and not os.path.exists(file):
        raise UsageError(f"There is no plan file {file}. If it is a model, write --model {file}")


def _header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not colon:
        raise UsageError("Write a header as 'Name: value'.")
    return name.strip(), value.strip()


def _tags(texts: list[str]) -> dict[str, str]:
    tags: dict[str, str] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals:
            raise UsageError(f"Write a tag as KEY=VALUE, such as commit=abc123, not as {text!r}.")
        if tags.setdefault(key.strip(), value) != value:
            raise UsageError(f"The tag {key.strip()} is given twice.")
    return tags


def _body(text: str) -> dict[str, Any]:
    try:
        body = json.loads(text)
    except ValueError:
        body = None
    if not isinstance(body, dict):
        raise UsageError("""--body takes a JSON object, such as '{"top_p": 0.9}'.""")
    return body
