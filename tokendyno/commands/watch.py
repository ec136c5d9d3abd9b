"""`tokendyno watch` reads running servers' metrics, and sends them no work."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tokendyno.commands.options import RunOptions, SummaryOption, Text, Texts
from tokendyno.exits import ExitCode


def _option(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, show_default=False)


def watch(
    urls: Annotated[
        list[str], typer.Argument(metavar="URL...", help="[label=]URL of each server or replica.")
    ],
    duration: Annotated[
        Text, _option("--duration", "TIME", "Such as 10m or 24h. Default: until Ctrl-C.")
    ] = None,
    slo: Annotated[
        Text, _option("--slo", "LIMITS", "Such as ttft.p99=500ms. Gives the share of time met.")
    ] = None,
    interval: Annotated[
        Text, _option("--interval", "TIME", "Between scrapes. Default: 1s, more for a large page.")
    ] = None,
    api_key_env: Annotated[
        Text, _option("--api-key-env", "VAR", "The variable that holds the API key.")
    ] = None,
    headers: Annotated[
        Texts, _option("--header", "NAME:VALUE", "An HTTP header. Write a secret as ${VAR}.")
    ] = None,
    tags: Annotated[Texts, _option("--tag", "KEY=VALUE", "Store this in the results.")] = None,
    out: Annotated[
        Path | None, _option("--out", "DIR", "The run folder. Default: a new one in runs/.")
    ] = None,
    summary: SummaryOption = None,
) -> None:
    """Watch running servers through /metrics, without loading them.

    It shows the traffic and latencies of vLLM, SGLang, llama.cpp or ref as they happen. At the end
    it says what limited each server, and writes workload.toml: traffic like theirs, with no prompt
    in it. It exits with 4 if some server's counters could never be read.

    \b
    Examples:
      tokendyno watch http://127.0.0.1:8000 --duration 10m
      tokendyno watch a=http://127.0.0.1:8000 b=http://127.0.0.1:8001 --slo ttft.p99=500ms
    """
    from harness.watch.options import read_options
    from harness.watch.run import run_watch
    from reports.formats import show
    from reports.render.live_watch import watch_view
    from reports.views.report import run_document
    from tokendyno.commands.running import save_report

    asked = RunOptions(api_key_env=api_key_env, headers=headers, tags=tags, out=out).asked
    options = read_options(urls, duration=duration, interval=interval, slo=slo, **asked.flags)
    with watch_view(options.duration_s) as onlooker:
        results = run_watch(options, asked.folder, ("tokendyno", *sys.argv[1:]), onlooker)
    show(run_document(results, asked.folder), summary)
    save_report(asked.folder)
    if not all(each.seen_s for each in results.watch):
        raise typer.Exit(ExitCode.INVALID)
