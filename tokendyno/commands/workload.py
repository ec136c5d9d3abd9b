"""`tokendyno workload` describes a workload, or freezes it, without sending it."""

from pathlib import Path
from typing import Annotated

import typer

from tokendyno.commands.options import JsonOption


def workload(
    source: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="NAME|FILE SETTING=VALUE",
            help="A preset, a file of requests, a folder of agent traces or a TOML mix, "
            "then any settings.",
            show_default=False,
        ),
    ] = None,
    requests: Annotated[
        int | None, typer.Option(metavar="N", help="Take this many requests.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="M", help="Count real prompts with its tokenizer.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Orders a mix's lengths.")] = 0,
    freeze: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the requests, to send them unchanged.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show what a workload is made of, or list the presets.

    \b
    Settings, which `--workload 'NAME SETTING=VALUE'` takes too:
      Lengths   input_len  output_len  output_cap  scale
      Fitting   window  speedup  context  overflow=clip|scale|drop
      Sampling  temperature  ignore_eos
      Sending   images  image_size  batch_size  bodies=verbatim|text
      Sessions  sessions  think_cap  history=true  turns=all
      Reading   input_column  output_column  time_column  session_column
                system_column  time_unit  date_order  block_size

    \b
    Examples:
      tokendyno workload high-variance output_cap=128
      tokendyno workload trace.csv window=10m-15m speedup=2 context=4096 overflow=clip
      tokendyno workload agent-traces/ sessions=16 think_cap=10
      tokendyno workload log.csv input_column=in output_column=out --freeze log.jsonl.gz
    """
    from reports.formats import render_json
    from reports.render.terminal import show
    from reports.views.workload import presets_document, workload_document
    from tokendyno_errors import WorkloadError
    from workloads import frozen
    from workloads.build import build
    from workloads.generate.presets import PRESETS
    from workloads.spec import spec_from_words
    from workloads.summary import inspect

    if not source:
        if freeze:
            raise WorkloadError("Name the preset or the file to freeze.")
        return print(render_json(PRESETS), end="") if as_json else show(presets_document())
    spec, tokenizer = spec_from_words(source), _tokenizer(model)
    summary = inspect(spec, requests, seed, tokenizer)
    if freeze:
        built = build(spec, requests, None, seed, tokenizer)
        frozen.freeze(built, freeze, replace_other=False)
        typer.echo(f"Froze {len(built.requests):,} requests, hash {built.hash}.", err=True)
    return print(render_json(summary), end="") if as_json else show(workload_document(summary))


def _tokenizer(model: str | None) -> Path | None:
    if model is None:
        return None
    from harness.models.resolve import resolve

    return resolve(model, weights=False).tokenizer
