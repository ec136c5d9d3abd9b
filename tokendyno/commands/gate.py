"""`tokendyno gate` decides whether a candidate is slower than a baseline."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from harness.budget import Budget
from harness.keys import without_keys
from harness.paths import private
from tokendyno.commands.options import AllowDifferent, RunOptions, under, with_run_options_but
from tokendyno.exits import ExitCode

if TYPE_CHECKING:
    from harness.gate.decision import Decision
    from harness.plan.schedule import Schedule
    from harness.run.runner import Chooser

EXIT_CODES = {
    "pass": ExitCode.GOOD,
    "fail": ExitCode.REGRESSION,
    "inconclusive": ExitCode.INCONCLUSIVE,
    "not comparable": ExitCode.INVALID,
}
REPORT_S = 4.0
SIDE = "A run folder (RUN:LABEL for one of its engines), an engine, or a label in the plan."
COMMAND = "Start that engine with this program, such as another checkout's."
_sides, _limits, _files = map(under, ("Sides", "Decision", "Files"))


@with_run_options_but("engines", "quant", "reference")
def gate(
    options: RunOptions,
    baseline: Annotated[str, _sides("--baseline", "RUN|SPEC", SIDE)],
    candidate: Annotated[str, _sides("--candidate", "RUN|SPEC", "The same, for the candidate.")],
    baseline_command: Annotated[str | None, _sides("--baseline-command", "CMD", COMMAND)] = None,
    candidate_command: Annotated[
        str | None, _sides("--candidate-command", "CMD", "The same, for the candidate.")
    ] = None,
    margin: Annotated[str, _limits("--margin", "SHARE", "The slowdown to allow: 5%.")] = "5%",
    budget: Annotated[
        str | None,
        _limits("--budget", "TIME", "End within this, start-up included. Default: about 5m."),
    ] = None,
    metric: Annotated[
        list[str] | None,
        _limits("--metric", "NAME", "Gate this beside output tok/s, such as ttft_ms.p99."),
    ] = None,
    guard: Annotated[
        list[str] | None,
        _limits("--guard", "NAME=SHARE", "Change a guard's margin, as in ttft=100% or tpot=off."),
    ] = None,
    floor: Annotated[
        list[str] | None,
        _limits("--floor", "NAME=VALUE", "The worst that the candidate's mean of a metric may be."),
    ] = None,
    max_kl: Annotated[
        float | None,
        _limits("--max-kl", "X", "The most KL from the baseline to allow, in nats per token."),
    ] = None,
    allow_inconclusive: Annotated[
        bool,
        _limits(
            "--allow-inconclusive", None, "Exit with 0, not 3, when the result is inconclusive."
        ),
    ] = False,
    allow_different: AllowDifferent = None,
    markdown: Annotated[Path | None, _files("--markdown", "FILE", "Write the decision.")] = None,
    junit: Annotated[Path | None, _files("--junit", "FILE", "Write it as JUnit XML.")] = None,
) -> None:
    """Decide whether a candidate is slower than a baseline, for CI.

    Two live engines take short slices of the load in turn, until it knows or the budget ends.
    It gates throughput, or latency at a set rate, and always guards TTFT, TPOT and failures.
    Exit codes: 0 pass, 1 regression, 3 inconclusive, 4 invalid or not comparable.

    \b
    Examples:
      tokendyno gate --baseline runs/before --candidate runs/after --metric ttft_ms.p50
      tokendyno gate --baseline runs/before --candidate http://127.0.0.1:8000
      tokendyno gate --baseline http://127.0.0.1:8000 --candidate http://127.0.0.1:8001 --budget 2m
      tokendyno gate --baseline vllm --baseline-command old/bin/vllm --candidate vllm --model M
      tokendyno gate --baseline vllm --candidate 'vllm --quantization fp8' --max-kl 0.02
    """
    clock = Budget.of(budget)

    from harness.gate.options import parse_rules
    from harness.gate.run import run_gate
    from harness.results.run import Command
    from reports.formats import render_html, show, write_text
    from reports.render.markdown import render as render_markdown
    from reports.render.screen import one_screen
    from reports.views.gate import gate_document, gate_junit
    from tokendyno.commands.running import run_watched, save_report

    def measure(schedule: "Schedule", choose: "Chooser[Decision]") -> "Decision":
        _, decision = run_watched(Command.GATE, schedule, choose, options)
        if clock.left_s > REPORT_S:  # Otherwise `tokendyno report` draws it later.
            save_report(options.asked.folder)
        return decision

    rules = parse_rules(
        margin, metric or [], floor or [], allow_different or [], max_kl, guard or []
    )
    sides, commands = (baseline, candidate), (baseline_command, candidate_command)
    decision, folder, runs = run_gate(options.asked, sides, commands, rules, clock, measure)
    subtitle = f"{_name(candidate, candidate_command)} against {_name(baseline, baseline_command)}"
    document = gate_document(decision, subtitle, allow_inconclusive, runs)
    show(document, options.summary)
    asked = one_screen(document) if options.summary else document
    junit_xml = gate_junit(decision, allow_inconclusive)
    if folder:
        write_text(folder / "gate.md", render_markdown(document))
        write_text(folder / "gate.html", render_html(document))
        write_text(folder / "junit.xml", junit_xml)
    if markdown:
        write_text(markdown, render_markdown(asked))
    if junit:
        write_text(junit, junit_xml)
    if job_summary := os.environ.get("GITHUB_STEP_SUMMARY"):  # Other steps write there too.
        write_text(Path(job_summary), f"\n{render_markdown(asked)}", mode="a")
    code = EXIT_CODES[decision.outcome]
    excused = allow_inconclusive and code is ExitCode.INCONCLUSIVE
    raise typer.Exit(ExitCode.GOOD if excused else code)


def _name(side: str, command: str | None) -> str:
    return private(without_keys(f"{side} ({command})" if command else side))
