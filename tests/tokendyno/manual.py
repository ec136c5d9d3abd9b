"""Takes the commands, code and links out of the README, docs/ and the commands' help."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

import typer.main

from tokendyno.cli import EXAMPLES, build_app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
COMMANDS = typer.main.get_command(build_app()).commands

FENCE = re.compile(r"^ *(`{3,})(\w*)\n(.*?)^ *\1$", re.MULTILINE | re.DOTALL)
SPAN = re.compile(r"`([^`]+)`")
LINK = re.compile(r"\]\(([^)\s]+)[^)]*\)|\b(?:src|srcset|href)=\"([^\"]+)\"|^\[.+\]: +(\S+)", re.M)
SHELLS = ("sh", "bash", "shell", "console", "yaml")


class Snippet(NamedTuple):
    page: str
    text: str

    def __str__(self):
        return f"{self.page}: {self.text.strip().splitlines()[0][:90]}"


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(*languages):
    return [
        Snippet(name_of(page), code)
        for page in PAGES
        for _, language, code in FENCE.findall(page.read_text())
        if language in languages
    ]


def shell_lines():
    helps = [Snippet(f"{name} --help", command.help) for name, command in COMMANDS.items()]
    examples = [Snippet(page, text.partition("Examples:")[2]) for page, text in helps]
    examples.append(Snippet("--help", "\n".join(EXAMPLES.values())))
    return [
        Snippet(page, shlex.join(words))
        for page, code in blocks(*SHELLS) + examples
        for line in code.replace("\\\n", " ").splitlines()
        for words in _simple_commands(line.strip().removeprefix("$ "))
    ]


def _simple_commands(line):
    """Each as a shell would start it, with our own program under its plain name."""
    if not re.search(r"\b(tokendyno|make|python3?)\b", line):
        return
    for part in re.split(r" (?:&&|\|) ", line):
        command = shlex.join(shlex.split(part.partition(" > ")[0], comments=True))
        command = re.sub(r"^(\w+=\S+ )*(\S*/bin/)?", "", command)
        command = re.sub(r"^(python3?|torchrun .*) -m tokendyno", "tokendyno", command)
        if command:
            yield shlex.split(command)


def prose(page):
    return FENCE.sub("", page.read_text())


def spans(page):
    return [" ".join(span.split()) for span in SPAN.findall(prose(page))]


def relative_links(page):
    targets = ("".join(groups) for groups in LINK.findall(SPAN.sub("", prose(page))))
    return [target for target in targets if not re.match(r"[a-z]+:", target)]


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ +(.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
