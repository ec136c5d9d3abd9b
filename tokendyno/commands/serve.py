"""`tokendyno serve`: the reference engine behind an OpenAI-compatible API."""

import inspect
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec
import typer

from engine_ref.config import EngineConfig
from engine_ref.errors import ConfigError
from engine_ref.model.config import read_config
from engine_ref.serve.options import ServerOptions
from harness import __version__

# Each field of EngineConfig becomes a flag, with its type and default, under one of these headings.
ENGINE_HELP = {
    "Model": {
        "dtype": "Of the arithmetic, and of the weights and the KV cache unless they are FP8.",
        "quantization": "fp8 rounds a 16-bit checkpoint's layers to FP8 as they load. auto runs "
        "the checkpoint as it is stored, in 16 bits or in FP8.",
        "device": "auto takes a GPU if there is one.",
        "random_weights": "Draw the weights on the device, and read no weight file.",
        "seed": "For random weights, and for requests that bring no seed.",
        "tensor_parallel": "Split each layer over this many devices.",
        "pipeline_parallel": "Split the layers into this many stages.",
    },
    "Scheduling": {
        "max_model_len": "Most tokens in a request, prompt and output together. By default the "
        "model's own context, if the KV pool holds it.",
        "max_num_seqs": "Most sequences that run at once.",
        "max_num_batched_tokens": "Most tokens in a step. By default 8,192 on a GPU, 512 on a CPU.",
        "max_stall_ms": "On a GPU, how long a step's prompts may hold up the running streams. A "
        "long queue stretches it, and 0 lifts it.",
        "batching": "static is the baseline: a batch runs until its longest member ends.",
        "policy": "Who runs next: first come, shortest job, lowest `priority`, or a fair share of "
        "tokens for each `user`.",
        "aging": "What a second of waiting earns: tokens under sjf, levels under priority.",
    },
    "KV cache": {
        "kv": "The baselines reserve up front: contiguous a request's whole length, and "
        "contiguous-context the whole context.",
        "kv_cache_dtype": "fp8 holds twice the tokens in the same memory.",
        "block_size": "Tokens in a block.",
        "kv_cache_bytes": "The pool's size. By default it is sized from free memory.",
        "gpu_memory_utilization": "The share of free GPU memory to take.",
        "prefix_cache": "Reuse the blocks of prompts that begin alike.",
    },
    "Speculative decoding": {
        "speculative": "Check several draft tokens in each step. ngram takes them from earlier in "
        "the request, and draft from --draft-model. The output stays the same.",
        "draft_model": "A small model with the same vocabulary: a Hub id, a folder or "
        "synthetic:NAME.",
        "speculative_tokens": "Most drafts per sequence in a step, from 1 to 7.",
        "adaptive_drafts": "Use fewer drafts, or none, while they do not pay.",
        "accept_length": "For benchmarks on random weights: accept drafts whatever they are, so "
        "that a step gives this many tokens on average. The output is then not the model's.",
    },
    "Optimisations, each with an off switch": {
        "attention": "Our Triton kernels, or FlashAttention. auto takes the faster that is there.",
        "shared_prefix_attention": "Read a prefix once for all the streams that share it.",
        "graphs": "Replay steps as CUDA graphs.",
        "overlap": "Plan the next step while the device runs this one.",
        "chunked_prefill": "Spread a long prompt over steps, beside the running streams.",
        "trim_last_layer": "Run the last layer's MLP only on the tokens that are sampled from.",
        "fuse_norm": "One kernel for the residual add and RMSNorm.",
        "fuse_rope": "One kernel for QK-norm, rope and the KV store.",
        "fuse_activation": "One kernel for SiLU × up.",
        "fuse_matvec": "Our own fused matrix-vector kernels for a step of one token.",
        "fuse_decode": "One kernel for rope, the KV store and attention for a few streams.",
        "fuse_sampler": "Our own sampler, which applies top-k, top-p and min-p without a sort.",
        "small_matmul": "Our own matrix product for small batches (Hopper and later).",
        "stream_weights": "Let that product read its weights before its inputs are ready (Hopper).",
        "pipelined_prefill": "Prefill attention that copies and multiplies at once (Hopper).",
        "pipelined_experts": "Products for experts that copy and multiply at once (Hopper).",
        "fp8_decode": "Decode attention made for an FP8 KV cache (Hopper).",
        "early_launch": "Start a kernel while the one before it ends (Hopper and later).",
    },
}
# The type and the placeholder of each flag that is unset by default and is not a whole number.
OPTIONAL_FLAGS: dict[str, tuple[Any, str]] = {
    "draft_model": (str | None, "MODEL"),
    "accept_length": (float | None, "L"),
}
SERVER = ServerOptions(name="")


def serve(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hub id, a folder or synthetic:NAME.")
    ],
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = SERVER.host,
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="0 takes a free one.")
    ] = SERVER.port,
    served_model_name: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="What clients call the model. By default, MODEL."),
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(
            metavar="KEY",
            envvar="TOKENDYNO_SERVE_API_KEY",
            help="Require this key on every route but /health. The variable keeps it out of `ps`.",
        ),
    ] = None,
    max_queue: Annotated[
        int,
        typer.Option(
            metavar="N", min=0, help="Most sequences that may wait. Beyond it, requests get 429."
        ),
    ] = SERVER.max_queue,
    drain_timeout: Annotated[
        float,
        typer.Option(
            metavar="S", min=0, help="Seconds that open requests get after SIGTERM or Ctrl-C."
        ),
    ] = SERVER.drain_timeout_s,
    profile_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Turn on /start_profile, and write its traces here."),
    ] = None,
    **settings: Any,
) -> None:
    """Serve a model with the reference engine, on an OpenAI-style API.

    \b
    Examples:
      tokendyno serve HuggingFaceTB/SmolLM2-135M-Instruct
      tokendyno serve synthetic:qwen3-0.6b --port 8001 --policy fair --no-graphs
    """
    from engine_ref.serve.launch import serve as launch

    config = _engine_config(model, settings)
    folders = {"model": _folder(model, config)}
    if config.draft_model:
        folders["draft_model"] = _folder(config.draft_model, config)
    options = ServerOptions(
        name=served_model_name or model,
        version=__version__,
        host=host,
        port=port,
        api_key=api_key,
        max_queue=max_queue,
        drain_timeout_s=drain_timeout,
        profile_dir=profile_dir,
    )
    launch(msgspec.structs.replace(config, **folders), options)


def _folder(model: str, config: EngineConfig) -> str:
    from harness.models.resolve import resolve

    found = resolve(model, weights=not config.random_weights)
    if found.gguf:
        raise ConfigError(f"The reference engine does not run GGUF files, such as {model}.")
    read_config(found.folder)  # This refuses a model before anything starts.
    return str(found.folder)


def _engine_config(model: str, settings: dict[str, Any]) -> EngineConfig:
    for field in msgspec.structs.fields(EngineConfig)[1:]:
        try:
            msgspec.convert(settings[field.name], field.type)
        except msgspec.ValidationError as error:
            choices = _choices(field.type)
            reason = f"Choose from {', '.join(choices)}" if choices else str(error)
            raise ConfigError(
                f"{_flag(field.name)} cannot be {settings[field.name]!r}. {reason}."
            ) from None
    return EngineConfig(model=model, **settings)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _choices(annotation: Any) -> tuple[str, ...]:
    return get_args(annotation) if get_origin(annotation) is Literal else ()


def _parameter(field: msgspec.structs.FieldInfo, heading: str, text: str) -> inspect.Parameter:
    kind, metavar = type(field.default), "|".join(_choices(field.type)) or "N"
    if field.default is None:
        kind, metavar = OPTIONAL_FLAGS.get(field.name, (int | None, "N"))
    elif kind is bool:
        metavar = ""
    option = typer.Option(help=text, metavar=metavar or None, rich_help_panel=heading)
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=field.default,
        annotation=Annotated[kind, option],
    )


def _signature() -> inspect.Signature:
    """`serve`'s own parameters, with the engine's flags in place of `**settings`."""
    fields = {field.name: field for field in msgspec.structs.fields(EngineConfig)[1:]}
    *own, _ = inspect.signature(serve).parameters.values()
    described = [
        _parameter(fields[name], heading, text)
        for heading, texts in ENGINE_HELP.items()
        for name, text in texts.items()
    ]
    return inspect.Signature([*own, *described])


serve.__signature__ = _signature()  # type: ignore[attr-defined]
