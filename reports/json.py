"""Results as indented JSON, for `--json` and `--format json`."""

import json

import msgspec


def render(value: object) -> str:
    return json.dumps(msgspec.to_builtins(value), indent=2) + "\n"
