"""Drafts from a small model. It shares the target's rows and block tables, and has its own KV.

It samples with the target's settings and noise, so its draft is right whenever the two models agree
closely enough to pick the same winner.
"""

from pathlib import Path

from tokenizers import Tokenizer

from engine_ref.core.plan import Plan
from engine_ref.errors import ConfigError
from engine_ref.runner.runner import Runner


def draft_with(runner: Runner, plan: Plan) -> None:
    """Run the draft model once for each draft. Its sampler writes the drafts into the rows."""
    if plan.catch_up:
        runner.run(*runner.load(Plan([], [], [], [], plan.catch_up)))
    for place in range(max(plan.drafts, default=0)):
        chosen = [index for index, count in enumerate(plan.drafts) if count > place]
        # If all of a row's last drafts were accepted, this model has not read the last of them.
        # So the first pass begins one token early.
        offset, extra = (place, 0) if place else (-1, 1)
        step = Plan(
            updates=[],
            copies=[],
            decode_rows=[plan.decode_rows[index] for index in chosen],
            decode_positions=[plan.decode_positions[index] + offset for index in chosen],
            chunks=[],
            drafts=[extra] * len(chosen),
            slack=[plan.slack[index] for index in chosen],
        )
        runner.run(*runner.load(step, offset))


def check_vocabularies(target: Path, draft: Path, target_size: int, draft_size: int) -> None:
    """Refuse a draft model whose token ids mean something else than the target's."""
    if target_size != draft_size:
        raise ConfigError(
            f"The draft model has a vocabulary of {draft_size:,} tokens and the model has "
            f"{target_size:,}. Choose a --draft-model with the same vocabulary."
        )
    ours, theirs = _vocabulary(target), _vocabulary(draft)
    # Models of one family often name their special tokens differently.
    if ours and theirs and len(ours.items() & theirs.items()) < 0.9 * len(ours):
        raise ConfigError(
            "The draft model's tokenizer gives tokens other ids than the model's does. Choose a "
            "--draft-model with the same vocabulary."
        )


def _vocabulary(folder: Path) -> dict[str, int]:
    try:
        text = (folder / "tokenizer.json").read_text(encoding="utf-8-sig")
        return dict(Tokenizer.from_str(text).get_vocab())
    except Exception:  # The engine runs on ids without this file. The front end reports damage.
        return {}
