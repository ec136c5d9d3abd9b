"""Builds the command line and its help, and turns a user's mistake into one message."""

import errno
import importlib
import io
import sys
import traceback
from typing import Annotated, Any, TextIO

import typer
from typer.core import TyperCommand, TyperGroup

from engine_ref.errors import EngineError
from harness import __version__
from harness.keys import without_keys
from tokendyno.exits import ExitCode
from tokendyno_errors import WRITE_FAILURES, UsageError

# Every command, with the arguments of one example.
QUESTIONS = {
    "How is my server doing?": {
        "watch": "http://127.0.0.1:8000 --duration 10m",
    },
    "Which engine is fastest, and at which precision?": {
        "bench": "--engine ref --engine llamacpp --quant Q8_0",
        "capacity": "--engine vllm --slo ttft.p99=500ms",
        "report": "runs/NAME --output report.html",
        "compare": "runs/before runs/after",
    },
    "Are its answers right under load?": {
        "verify": "--engine vllm --workload chat --concurrency 64",
    },
    "Where does the time go?": {
        "profile": "--engine ref --engine vllm --concurrency 64",
        "trace": "before.json.gz after.json.gz",
    },
    "What should I deploy, and with which settings?": {
        "recommend": "--engine vllm --rate 100 --slo ttft.p99=500ms",
        "tune": "--engine vllm --workload chat --budget 30m",
    },
    "How much hardware does it take, and at what price?": {
        "size": "--engine vllm --rate 100 --slo ttft.p99=500ms",
        "predict": "runs/sized --rate 50,100,200 --replicas 4",
        "fit": "synthetic:llama-3.1-8b --gpu L4 --gpu H100",
    },
    "Did it get slower, and when?": {
        "gate": "--baseline runs/before --candidate runs/after",
        "history": "runs",
    },
    "What is there to measure with?": {
        "doctor": "",
        "workload": "chat",
        "serve": "HuggingFaceTB/SmolLM2-135M-Instruct",
    },
}
EXAMPLES = {
    name: f"tokendyno {name} {arguments}".strip()
    for commands in QUESTIONS.values()
    for name, arguments in commands.items()
}
COMMANDS = tuple(EXAMPLES)

# What else the machine can run out of, and what its owner can do about it.
SHORTAGES = WRITE_FAILURES | {
    errno.EACCES: "Check its permissions.",
    errno.EMFILE: "Raise the limit with `ulimit -n`.",
}


class CommandsByQuestion(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, EXAMPLES))
        for question, names in QUESTIONS.items():
            formatter.write(f"\n{question}\n")
            for name in names:
                summary = (self.commands[name].help or "").partition("\n")[0]
                formatter.write(f"  {name:{width}}  {summary}\n")
                formatter.write(f"  {'':{width}}    {EXAMPLES[name]}\n")


class Command(TyperCommand):
    def invoke(self, ctx: Any) -> Any:
        """Run the command, and show what it waits for, such as a download or a large file."""
        from reports.render.waits import waits_shown

        with waits_shown():
            return super().invoke(ctx)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """List the options under the headings that `rich_help_panel` gives them."""
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": []}
        for param in self.get_params(ctx):
            if record := param.get_help_record(ctx):
                heading = getattr(param, "rich_help_panel", None) or "Options"
                if param.param_type_name == "argument":  # Typer adds Python's type to its name.
                    heading, record = "Arguments", (param.metavar or record[0], record[1])
                sections.setdefault(heading, []).append(record)
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tokendyno {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """A dynamometer for LLM serving engines: how fast, whether to trust it, and why."""


def build_app() -> typer.Typer:
    app = typer.Typer(
        cls=CommandsByQuestion,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback(epilog="`tokendyno COMMAND --help` has its options, and more examples.")(_root)
    for name in COMMANDS:
        module = importlib.import_module(f"tokendyno.commands.{name}")
        app.command(name, cls=Command)(getattr(module, name))
    return app


def _escaped(text: str) -> str:
    """Escape control codes, since a message may quote a file or a server."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def _message_for(error: BaseException) -> str | None:
    """Return the message for a user's mistake, or None if the error is a bug."""
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(_message_for, error.exceptions)), None)
    if isinstance(error, OSError) and (advice := SHORTAGES.get(error.errno or 0)):
        place = f": {error.filename}" if error.filename else ""
        return f"{error.strerror}{place}. {advice}"
    return str(error) if isinstance(error, UsageError | EngineError) else None


class LenientStream(io.FileIO):
    """A standard stream that ignores failed writes, so that they do not change the exit code."""

    def __init__(self, stream: TextIO, harmless: type[OSError]) -> None:
        super().__init__(stream.fileno(), "w", closefd=False)
        self._harmless = harmless

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except self._harmless:
            return len(data)
        except OSError:
            self._harmless = OSError  # It is reported once, and not again as Python ends.
            raise


def _lenient(stream: TextIO, harmless: type[OSError]) -> TextIO:
    raw = io.BufferedWriter(LenientStream(stream, harmless))
    return io.TextIOWrapper(raw, stream.encoding, stream.errors, line_buffering=True)


def main(arguments: list[str] | None = None) -> None:
    if arguments is None and sys.stdout is sys.__stdout__ and sys.stdout and sys.stderr:
        # A reader such as `head` may leave early. Progress may be lost for any reason.
        sys.stdout = _lenient(sys.stdout, BrokenPipeError)
        sys.stderr = _lenient(sys.stderr, OSError)
    try:
        try:
            build_app()(arguments, prog_name="tokendyno")
        finally:
            print(end="", flush=True)
    except KeyboardInterrupt:  # While the commands load, before typer takes it over.
        sys.exit(ExitCode.INTERRUPTED)
    except Exception as error:
        if message := _message_for(error):
            print(f"Error: {_escaped(without_keys(message))}", file=sys.stderr)
            sys.exit(ExitCode.BAD_INPUT)
        print(without_keys(traceback.format_exc()), end="", file=sys.stderr)
        print("This is a bug in tokendyno. Please report it with the lines above.", file=sys.stderr)
        sys.exit(ExitCode.BUG)
