"""Tokens that requests must ban, because a server's build goes wrong when it picks one."""

from harness.engines.probe import CERTAIN, SHORT_QUESTION, end_token_ids, probe, probe_ignore_eos
from harness.engines.running import RunningServer
from harness.load.target import Target
from harness.models.gguf.vocabulary import partial_tokens, read_byte_level_bpe
from workloads.workload import Workload


async def tokens_to_ban(engine: RunningServer, workload: Workload, target: Target) -> list[int]:
    """Found by probing. The engine's record says why each kind of them is banned."""
    banned = await _fatal_partial_tokens(engine, target)
    if workload.ignore_eos and target.sends_ignore_eos:
        banned += await _unheeded_end_tokens(engine, target)
    return sorted(set(banned))


async def _unheeded_end_tokens(engine: RunningServer, target: Target) -> list[int]:
    """Some builds forget the ban that ignore_eos stands for."""
    end_ids = end_token_ids(engine, target)
    if not end_ids or not (await probe_ignore_eos(engine, target)).stopped:
        return []
    engine.note("This build ignores ignore_eos, so requests ban its end tokens.")
    return end_ids


async def _fatal_partial_tokens(engine: RunningServer, target: Target) -> list[int]:
    """Some builds fail a request on half a character. Our own GGUF files have none."""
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
