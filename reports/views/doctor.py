"""The view of `doctor`: what is installed, and a command to try."""

from collections.abc import Sequence

from harness.results.doctor import Check, Checkup, State
from reports.document import Block, Code, Document, Note, Table, Text, Tone, note_list, section

TONES = {State.FOUND: Tone.GOOD, State.WEAK: Tone.WARN, State.MISSING: Tone.MUTED}


def doctor_document(checkup: Checkup) -> Document:
    usable = [check.name for check in checkup.engines if check.state != State.MISSING]
    engines = " ".join(f"--engine {kind}" for kind in usable or ["http://127.0.0.1:8000"])
    blocks = [
        *section("Machine", _checks(checkup.machine)),
        *section("Engines", _checks(checkup.engines)),
        *section("Optional", _checks(checkup.extras)),
        *section("Try", [Code(f"tokendyno bench {engines}")]),
    ]
    return Document("tokendyno doctor", blocks)


def _checks(checks: Sequence[Check]) -> list[Block]:
    rows = [(each.name, Text(each.state, TONES[each.state]), each.detail) for each in checks]
    table = Table(("name", "state", "detail"), rows, keys=2, prose=[2])
    notes = [Note(f"{each.name}: {each.advice}") for each in checks if each.advice]
    return [table, *note_list(notes)]
