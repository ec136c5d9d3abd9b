"""Runs a study, or publishes a run under docs/."""

import argparse
import os
import re
import sys
from datetime import datetime
from pathlib import Path

from harness import CHECKOUT
from harness.devices.nvidia import gpus
from harness.results.folder import RESULTS, load_results
from reports import formats
from reports.render import terminal
from studies.pages import STUDIES, study_document, write_page
from studies.publishing import publish
from studies.study import Study
from tokendyno import cli
from tokendyno.exits import ExitCode
from tokendyno_errors import UsageError

DOCS = CHECKOUT / "docs"


def run_study(study: Study, cpu: bool, out: Path | None, flags: list[str], publishing: bool) -> int:
    """Run the study's plan, then show its tables and keep them in the run's folder."""
    out = out or Path("runs") / f"{study.name}-{datetime.now():%Y%m%d-%H%M%S}"
    plan = study.plan(cpu=cpu or not gpus())
    verb, *own_flags = study.command
    # The run records this as the command that repeats it.
    sys.argv[1:] = [verb, os.path.relpath(plan), *own_flags, "--out", str(out), *flags]
    status = 0
    try:
        cli.main()
    except SystemExit as stop:
        status = int(stop.code or 0)
    if status in (ExitCode.GOOD, ExitCode.INVALID) and (out / RESULTS).exists():
        results = load_results(out)
        write_page(study, results, out / "study.md", formats.MARKDOWN)
        print()
        terminal.show(study_document(study, results))
        print(f"\nThe study's page is {out / 'study.md'}.", file=sys.stderr)
        if publishing:
            publish_run(out, study.name)
    return status


def publish_run(run: Path, name: str, docs: Path = DOCS, commit: str | None = None) -> None:
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise UsageError(f"{name!r} cannot name a folder. Use letters, digits and dashes.")
    results = publish(run, docs / "results" / name, commit)
    print(f"Wrote {os.path.relpath(docs / 'results' / name)}.")
    if study := STUDIES.get(name):
        page = docs / "studies" / f"{name}.md"
        write_page(study, results, page, f"../results/{name}/{formats.MARKDOWN}")
        print(f"Wrote {os.path.relpath(page)}.")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m studies", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser(
        "run", help="Run a study. Other flags go to its command.", allow_abbrev=False
    )
    run.add_argument("name", choices=STUDIES)
    run.add_argument("--cpu", action="store_true", help="Use the CPU plan, even with a GPU.")
    run.add_argument("--out", type=Path, metavar="DIR")
    run.add_argument("--publish", action="store_true", help="Then publish it, as `publish` does.")
    publishing = commands.add_parser(
        "publish", help="Copy a run to docs/results/NAME. If NAME is a study, write its page too."
    )
    publishing.add_argument("run", type=Path, metavar="RUN")
    publishing.add_argument("name", metavar="NAME")
    publishing.add_argument(
        "--commit", help="The commit that was measured, if the run was made outside a git checkout."
    )
    return parser


def main() -> int:
    parser = build_parser()
    arguments, flags = parser.parse_known_args()
    try:
        if arguments.command == "run":
            study = STUDIES[arguments.name]
            return run_study(study, arguments.cpu, arguments.out, flags, arguments.publish)
        parser.parse_args()
        publish_run(arguments.run, arguments.name, commit=arguments.commit)
    except UsageError as error:
        print(f"Error: {error}", file=sys.stderr)
        return ExitCode.BAD_INPUT
    return ExitCode.GOOD


if __name__ == "__main__":
    sys.exit(main())
