"""Finds the tokens that requests must ban because a llama.cpp build mishandles them."""

from harness.engines.probe import CERTAIN, SHORT_QUESTION, end_token_ids, probe, probe_ignore_eos
from harness.engines.running import RunningServer
from harness.load.target import Target
from harness.models.gguf.vocabulary import partial_tokens, read_byte_level_bpe
from workloads.workload import Workload


async def tokens_to_ban(engine: RunningServer, workload: Workload, target: Target) -> list[int]:
    """Probe the server for tokens to ban, and note each reason in its record."""
    banned = await _fatal_partial_tokens(engine, target)
    if workload.ignore_eos and target.sends_ignore_eos:
        banned += await _end_tokens_to_ban(engine, target)
    return sorted(set(banned))


async def _end_tokens_to_ban(engine: RunningServer, target: Target) -> list[int]:
    """Return the end tokens if this build stops at them despite ignore_eos."""
    end_ids = end_token_ids(engine, target)
    if not end_ids or not (await probe_ignore_eos(engine, target)).stopped:
        return []
    engine.note("This build ignores ignore_eos, so requests ban its end tokens.")
    return end_ids


async def _fatal_partial_tokens(engine: RunningServer, target: Target) -> list[int]:
    """Return the tokens that hold part of a character, if they fail a request."""
    raw = read_byte_level_bpe(target.tokenizer) if target.tokenizer else None
    partial = partial_tokens(raw) if raw else []
    if not partial:
        engine.note(
            "Some of its builds fail a request whose output is not valid UTF-8. If "
            "requests fail so, give --model, so that such tokens can be banned."
        )
        return []
    bias = {str(partial[0]): CERTAIN}
    if (await probe(engine, target, SHORT_QUESTION, logit_bias=bias, max_tokens=4)).worked:
        return []
    engine.note(
        f"It fails on invalid UTF-8, so each request bans {len(partial):,} tokens that hold part "
        "of a character. That may slow its sampler; for the price, run it beside an engine whose "
        "body sets logit_bias = []."
    )
    return list(partial)
