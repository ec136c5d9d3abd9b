"""Rules that check that the server did the work that it was asked for."""

import numpy as np
from numpy.typing import NDArray

from harness import thresholds
from harness.load.records import UNKNOWN, Records
from harness.metrics.distortions import COUNTS
from harness.results.findings import Finding, Severity
from harness.results.metrics import Metrics

READ_LOG = "Read the server's log."
REFUSAL_ADVICE = "Start it with the flags or the model that the feature needs, or leave that out."
FAILURE_ADVICE = {
    "HTTP 400": "Check that the server knows each field, and that its context holds the prompts "
    "with their chat template. A lower context= on the workload leaves room for one.",
    "HTTP 401": "Check the API key.",
    "HTTP 403": "Check the API key.",
    "HTTP 404": "Check the URL, the endpoint and the model's name.",
    "HTTP 429": "The server turned requests away. Lower the load, or lengthen its queue.",
    "timeout": "Raise the timeout if the server is only slow. Otherwise read its log.",
    "not sent": "Raise the timeout if the server is only slow. Otherwise read its log.",
    "connection error": "Check that the server is up and in reach, and read its log.",
    "malformed stream": "Check that the URL streams OpenAI-style server-sent events.",
    "too many open files": "Each stream takes one. Raise the hard limit with `ulimit -n`, or "
    "spread the streams over more --workers.",
    "worker lost": "Run the cell again.",
}


def failed_requests(records: Records, metrics: Metrics) -> Finding | None:
    """Flag failed requests, which do no work and free their place sooner than the others."""
    if not metrics.requests_failed:
        return None
    total = len(records.requests)
    share, commonest = metrics.requests_failed / total, metrics.failures[0]
    refused = commonest.cause.endswith(records.header.refusals)
    causes = ", ".join(f"{failure.cause} × {failure.count:,}" for failure in metrics.failures)
    return Finding(
        code="failed_requests",
        severity=Severity.INVALID if share > thresholds.MAX_FAILED_SHARE else Severity.SUSPECT,
        message=f"{metrics.requests_failed:,} of {total:,} requests failed ({causes}). "
        f"For example: {commonest.sample}",
        advice=REFUSAL_ADVICE if refused else FAILURE_ADVICE.get(commonest.cause, READ_LOG),
    )


def nothing_measured(records: Records, metrics: Metrics) -> Finding | None:
    if metrics.requests_ok:
        return None
    if metrics.requests_failed > thresholds.MAX_FAILED_SHARE * len(records.requests):
        return None  # failed_requests reports this.
    return Finding(
        code="nothing_measured",
        severity=Severity.INVALID,
        message=f"No request ran to its end, and {metrics.requests_cancelled:,} were cancelled.",
        advice="Send more requests, run for longer, or cancel fewer.",
    )


def wrong_output_length(records: Records, metrics: Metrics) -> Finding | None:
    """Flag replies of the wrong length. An engine that stops early looks faster than it is."""
    ok = records.ok
    ok = ok[ok["output_tokens"] != UNKNOWN]
    if metrics.output_tokens is None and len(ok) == metrics.requests_ok:
        return None  # The text contradicts the server's count.
    if not len(ok := ok[ok["asked_output_tokens"] > 0]):
        return None
    asked, delivered = ok["asked_output_tokens"], ok["output_tokens"]
    # Text need not tokenise back to the tokens that made it, so our own count proves less.
    severity = Severity.SUSPECT if ok["retokenised"].any() else Severity.INVALID
    # Request by request, so that long replies cannot make up for short ones.
    share = delivered.clip(max=asked).sum() / asked.sum()
    if records.header.ignore_eos and share < thresholds.MIN_DELIVERED_SHARE:
        return Finding(
            code="short_output",
            severity=severity,
            message=f"The server delivered {share:.1%} of the tokens asked for: "
            f"{(delivered < asked).sum():,} of {len(ok):,} replies were short.",
            advice="Check that it honours ignore_eos and its context holds prompt plus output.",
        )
    share = delivered.clip(min=asked).sum() / asked.sum()
    if share > thresholds.MAX_DELIVERED_SHARE:
        return Finding(
            code="long_output",
            severity=severity,
            message=f"The server delivered {share:.1%} of the tokens asked for: "
            f"{(delivered > asked).sum():,} of {len(ok):,} replies were too long.",
            advice="Check that it honours max_tokens, and that no extra body field overrides it.",
        )
    return None


def prompt_mismatch(records: Records, metrics: Metrics) -> Finding | None:
    """Flag a server that counts other prompt lengths: it truncates, or has another tokenizer."""
    if metrics.input_tokens is None or not records.header.exact_prompts:
        return None
    ok = records.ok
    asked, counted = ok["asked_input_tokens"], ok["input_tokens"]
    fewer = (asked - counted - thresholds.ADDED_TOKENS).clip(min=0).sum()
    more = (counted - asked - _added_tokens(records) * ok["inputs"].clip(min=1)).clip(min=0).sum()
    if fewer + more <= thresholds.PROMPT_TOLERANCE * asked.sum():
        return None
    return Finding(
        code="prompt_mismatch",
        severity=Severity.INVALID,
        message=f"The server counted {metrics.input_tokens:,} prompt tokens where "
        f"{asked.sum():,} were sent.",
        advice="Check that it has the same tokenizer, and that it does not truncate prompts.",
    )


def prompts_cut(records: Records, metrics: Metrics) -> Finding | None:
    """Flag truncated text prompts. Their exact length is unknown, but is at least their words."""
    ok = records.ok
    ok = ok[ok["input_tokens"] != UNKNOWN]
    if records.header.exact_prompts or not len(ok):
        return None
    asked, counted, least = ok["asked_input_tokens"], ok["input_tokens"], ok["least_input_tokens"]
    missing = (least - counted - thresholds.ADDED_TOKENS).clip(min=0)
    if missing.sum() > thresholds.PROMPT_TOLERANCE * asked.sum():
        cut = missing > 0
    elif _is_limit(int(counted.max()), asked[counted == counted.max()]):
        cut = counted == counted.max()
    else:
        return None
    return Finding(
        code="prompt_mismatch",
        severity=Severity.INVALID,
        message=f"The server cut {cut.sum():,} of {len(ok):,} prompts short, and so did less work: "
        f"it counted {counted[cut].sum():,} tokens where about {asked[cut].sum():,} were sent.",
        advice="Give it a longer context, so that it does not truncate prompts.",
    )


def _is_limit(count: int, estimates: NDArray[np.int32]) -> bool:
    """Return whether the top token count looks like a cut: round, or shared by unlike prompts.

    Code and scripts without spaces have too few words to show one.
    """
    spread = thresholds.CUT_LENGTH_SPREAD
    shared = len(estimates) > 2 and estimates.max() > spread * estimates.min()
    round_number = count % thresholds.ROUND_CUT_TOKENS == 0 and estimates.min() > spread * count
    return count >= thresholds.MIN_CUT_TOKENS and bool(shared or round_number)


def cache_reuse(records: Records, metrics: Metrics) -> Finding | None:
    """Flag more or fewer cached prompt tokens than the workload intends."""
    ok, intended = records.ok, records.header.intended_reuse
    ok = ok[ok["input_tokens"] > 0]
    # A request's later choices may find its own prompt in the cache.
    if not len(ok) or (ok["cached_tokens"] == UNKNOWN).all() or (ok["choices"] > 1).any():
        return None
    cached, prompts = ok["cached_tokens"].clip(min=0), ok["input_tokens"].sum()
    share = cached.sum() / prompts
    # What the server puts before every prompt is rightly cached.
    added = (ok["input_tokens"] - ok["asked_input_tokens"]).clip(0, _added_tokens(records))
    template = added + records.header.prompt_overhead + thresholds.ADDED_TOKENS
    beyond_template = (cached - template).clip(min=0).sum() / prompts
    evidence = f"{share:.0%} of the prompt tokens came from the server's cache"
    if intended is None:
        shared = records.header.estimated_reuse
        if share <= shared + (1 - shared) * thresholds.OWN_TEXT_CACHED_SHARE:
            return None
        return _warm_cache(Severity.SUSPECT, f"{evidence}: it may have seen these prompts before.")
    evidence += f", and the workload shares {intended:.0%}."
    if beyond_template > intended + thresholds.CACHE_TOLERANCE:
        return _warm_cache(Severity.INVALID, evidence)
    if share < intended - thresholds.CACHE_TOLERANCE:
        return Finding(
            code="cache_missed",
            severity=Severity.NOTE,
            message=evidence,
            advice="Its prefix cache may be off or too small, or the requests came all at once.",
        )
    return None


def uncleared_cache(metrics: Metrics, sent_before: bool) -> Finding | None:
    """Flag the user's own prompts when the server's cache could be neither salted nor cleared."""
    if not metrics.requests_ok or (metrics.cached_tokens is not None and not sent_before):
        return None
    when = "earlier in this run" if sent_before else "in another run"
    cached = metrics.cached_tokens
    told = (
        "does not report cached tokens" if cached is None else f"reports {cached:,} cached tokens"
    )
    return Finding(
        code="cache_not_cleared",
        severity=Severity.SUSPECT if sent_before and cached != 0 else Severity.NOTE,
        message=f"These prompts may not have been cold: the server's cache could not be cleared, "
        f"and may hold them from {when}. It {told}.",
        advice="Switch its prefix cache off, let tokendyno start it, or send made-up prompts.",
        figures=("ttft_ms",),
    )


def _warm_cache(severity: Severity, message: str) -> Finding:
    advice = "Restart the server, reset its prefix cache, or switch the cache off."
    return Finding(code="warm_cache", severity=severity, message=message, advice=advice)


def _added_tokens(records: Records) -> int:
    return thresholds.TEMPLATE_TOKENS if records.header.chat else thresholds.ADDED_TOKENS


def no_usage(records: Records, metrics: Metrics) -> Finding | None:
    if metrics.token_source == "tokenizer":
        return Finding(
            code="tokens_recounted",
            severity=Severity.NOTE,
            message="The server gave no usage, or zeros, so its text was tokenised to count it.",
            advice="Such a count can be a few percent off. Have the server report usage.",
            figures=("output_tokens", "output_tokens_per_s", "total_tokens_per_s", "tpot_ms"),
        )
    ok = records.ok
    if (np.where(ok["inputs"] > 0, ok["input_tokens"], ok["output_tokens"]) == UNKNOWN).any():
        return Finding(
            code="tokens_unknown",
            severity=Severity.SUSPECT,
            message="The server gave no usage, or zeros, and there is no tokenizer, so tokens "
            "went uncounted.",
            advice="Name the model with --model, so that its tokenizer can count the text.",
            figures=COUNTS,
        )
    return None
