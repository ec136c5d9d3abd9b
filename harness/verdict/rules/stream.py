"""Rules that check that the stream showed the model's tokens as they were generated."""

import numpy as np

from harness import thresholds
from harness.load.records import Records
from harness.metrics.distortions import PACE, distortions
from harness.metrics.timing import bursts
from harness.protocols.outcome import Outcome
from harness.results.findings import Finding, Severity
from harness.results.metrics import Metrics

UNBUFFER = (
    "Measure the server directly, or switch off the buffering of the proxy or gateway. Without "
    "one, the server's API process may be falling behind."
)
TRUE_USAGE = "Have the server report the usage of what it streams, or measure it with no gateway."

# For each distortion: what those replies did, what it hides, and what to do.
EXPLANATIONS = {
    "buffered_stream": (
        "were buffered: some {:,.0f} tokens came at once with the first",
        "TTFT, TPOT and ITL",
        UNBUFFER,
    ),
    "single_burst": (
        "were buffered or speculated: most of their tokens, some {:,.0f}, came at once",
        "TPOT and ITL",
        "Ask for longer replies.",
    ),
    "buffered_tail": (
        "were buffered after their first token, and came some {:,.0f} chunks at once",
        "ITL and stalls",
        UNBUFFER,
    ),
    "hidden_reasoning": (
        "have some {:,.0f} reasoning tokens in their usage that were never streamed",
        "TTFT and the steady throughput",
        "TPOT is that of the streamed tokens. Have the server stream its reasoning, or do none.",
    ),
    "lingering_stream": (
        "kept their stream open for some {:,.0f} ms after the last token",
        "E2E and throughput",
        "Have the server or its gateway send [DONE] as soon as the reply is over.",
    ),
    "usage_too_low": (
        "have a usage that their text contradicts: it holds more than the {:,.0f} tokens claimed",
        "Output tokens, their rates and TPOT",
        TRUE_USAGE,
    ),
    "usage_too_high": (
        "have a usage that their text contradicts: it cannot hold the {:,.0f} tokens claimed, so "
        "the count is wrong or includes hidden tokens, such as reasoning",
        "Output tokens, their rates, TTFT, TPOT and ITL",
        TRUE_USAGE,
    ),
}


def distorted(records: Records, metrics: Metrics) -> list[Finding]:
    """Explain each way in which the stream hid a figure."""
    findings = []
    for distortion in distortions(records):
        evidence, hidden, advice = EXPLANATIONS[distortion.code]
        replies = f"{distortion.shown.sum():,} of {metrics.requests_ok:,} replies"
        outcome = f"{hidden} are unknown." if distortion.widespread else "Latencies leave them out."
        size = np.median(distortion.sizes[distortion.shown])
        # Speculation alone can hide the pace, and that is no fault of the cell's.
        grave = distortion.widespread and not set(distortion.figures) <= set(PACE)
        findings.append(
            Finding(
                code=distortion.code,
                severity=Severity.SUSPECT if grave else Severity.NOTE,
                message=f"{replies} {evidence.format(size)}. {outcome}",
                advice=advice,
                figures=distortion.figures,
            )
        )
    return findings


def coalesced_chunks(records: Records, metrics: Metrics) -> Finding | None:
    """Note tokens that came in small bunches, whether from speculation or from a gateway."""
    if not (metrics.ttft_ms.count or metrics.itl_ms.count):
        return None
    ok, arrivals = records.requests["outcome"] == Outcome.OK, bursts(records)
    # A very fast server's chunks come together by no fault of anyone's.
    paced = metrics.tpot_ms.p50 is None or metrics.tpot_ms.p50 >= thresholds.MIN_PACE_MS
    together = arrivals.tokens[ok].sum() / (arrivals.count if paced else arrivals.chunks)[ok].sum()
    together = max(together, metrics.tokens_per_chunk or 0)
    if together <= thresholds.MAX_TOKENS_PER_CHUNK:
        return None
    message = f"Tokens came {together:,.1f} at a time on average, so ITL is not per token."
    figures: tuple[str, ...] = ("itl_ms",)
    early = float(np.median(arrivals.first_tokens[ok])) - 1
    if early >= 1:
        figures += ("ttft_ms", "tpot_ms")
        share = early / (np.median(arrivals.tokens[ok]) - 1)
        message += (
            f" If a gateway buffered them, TTFT runs to token {early + 1:,.0f} and TPOT is "
            f"{share:.1%} low."
        )
    return Finding(
        code="coalesced_chunks",
        severity=Severity.NOTE,
        message=message,
        advice="Compare TPOT. Beam search, speculation, a proxy or a busy front end can do this.",
        figures=figures,
    )


def empty_chunks(records: Records, metrics: Metrics) -> Finding | None:
    """Note replies that began with empty chunks, which may be padding or special tokens."""
    count = int((records.ok["unexplained_chunks"] > 0).sum())
    if not metrics.ttft_ms.count or count <= thresholds.MAX_MISCOUNTED_SHARE * metrics.requests_ok:
        return None
    return Finding(
        code="empty_chunks",
        severity=Severity.NOTE,
        message=f"{count:,} of {metrics.requests_ok:,} replies began with empty chunks, which may "
        "have held tokens with no text. TTFT runs to the first text.",
        advice="stream_options.continuous_usage_stats has vLLM say which chunks hold tokens.",
        figures=("ttft_ms",),
    )
