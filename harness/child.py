"""How to run one of our own modules in a new process, whether or not we are installed."""

import sys
from pathlib import Path

_ROOT = Path(__file__).parents[1]


def module_command(module: str) -> list[str]:
    # -P keeps the working directory off the path: a harness/ there is not ours.
    start = f"import sys; sys.path.insert(0, sys.argv.pop(1)); from {module} import main; main()"
    return [sys.executable, "-P", "-c", start, str(_ROOT)]
