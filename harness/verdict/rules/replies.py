"""Rules on whether replies were usable, and whether speculation had realistic work."""

from harness.answers.structured_output import Grade
from harness.load.records import Records
from harness.results.findings import Finding, Severity
from harness.results.metrics import Metrics
from harness.results.telemetry import ServerUse

PINNED_TOLERANCE = 0.1

FAULTS = {
    Grade.OFF_SCHEMA: "did not fit the schema",
    Grade.NOT_JSON: "did not parse as JSON",
    Grade.WRONG_TOOL: "called a tool that was not on offer",
    Grade.NO_TOOL_CALL: "called no tool though they had to",
    Grade.CUT_OFF: "were cut off at the token limit",
}


def invalid_replies(records: Records, metrics: Metrics) -> Finding | None:
    """Note replies that a client would have to throw away. The measured speed still holds."""
    counts = {text: count for each, text in FAULTS.items() if (count := _count(metrics, each))}
    if not counts:
        return None
    invalid = sum(counts.values())
    causes = ", ".join(f"{count:,} {text}" for text, count in counts.items())
    return Finding(
        code="invalid_replies",
        severity=Severity.NOTE,
        message=f"{invalid:,} of {invalid + _count(metrics, Grade.VALID):,} replies that had to be "
        f"a tool call or JSON were not valid: {causes}.",
        advice="Check the server's tool parser, chat template and guided decoding, and the limits.",
    )


def ungraded_replies(records: Records, metrics: Metrics) -> Finding | None:
    in_text = _count(metrics, Grade.ANSWERED_IN_TEXT)
    unusable = _count(metrics, Grade.SCHEMA_UNUSABLE)
    causes = []
    if in_text:
        causes.append(f"{in_text:,} answered in text, as their tool_choice allowed")
    if unusable:
        causes.append(f"{unusable:,} had a schema that is broken or has a remote $ref")
    if not causes:
        return None
    return Finding(
        code="ungraded_replies",
        severity=Severity.NOTE,
        message=f"Of {sum(metrics.replies.values()):,} replies to requests with tools or a schema, "
        f"some count as neither valid nor invalid: {', and '.join(causes)}.",
        advice="A server with no tool parser gives its calls as text. No schema is ever fetched.",
    )


def speculation_on_random(random_words: bool, random_weights: bool) -> Finding | None:
    """Flag speculation on random text or weights, where drafts all fail or all succeed."""
    present = {"random words": random_words, "random weights": random_weights}
    causes = [cause for cause in present if present[cause]]
    if not causes:
        return None
    return Finding(
        code="speculation_on_random",
        severity=Severity.SUSPECT,
        message=f"Speculative decoding was measured on {' and '.join(causes)}. How many drafts "
        "are accepted there, and so the speed, says nothing about real traffic.",
        advice="Use a trained model, with --workload natural or a log of your own requests.",
    )


def pinned_acceptance(length: float, metrics: Metrics, server: ServerUse | None) -> Finding:
    """Say that the output is not the model's, and flag steps that missed the pinned length."""
    message = (
        f"The accepted length was pinned at {length:g} tokens per step, so the output is not the "
        "model's."
    )
    if (reached := _missed_length(length, metrics, server)) is None:
        return Finding(
            code="pinned_acceptance",
            severity=Severity.NOTE,
            message=message,
            advice="Measure the length that your traffic reaches on a trained model, and pin that.",
        )
    return Finding(
        code="accept_length_missed",
        severity=Severity.SUSPECT,
        message=f"{message} The steps gave {reached:.2f}, so the engines' work may differ.",
        advice="An engine skips drafts that it cannot find, or that do not pay at this load.",
    )


def _missed_length(length: float, metrics: Metrics, server: ServerUse | None) -> float | None:
    """Return the tokens per decode step, if they are known to be far from the pinned length."""
    requests = metrics.requests_ok
    decoded = (metrics.output_tokens or 0) - requests  # Prefill gives the first.
    if server and server.accepted_tokens is not None and decoded > 0:
        # The engine's own mean leaves out the steps that had no draft.
        steps = max(decoded - server.accepted_tokens, 1)
        slack = PINNED_TOLERANCE * decoded / length + requests  # A reply ends inside a step.
        return decoded / steps if abs(steps - decoded / length) > slack else None
    reached = metrics.tokens_per_step
    return reached if reached and abs(reached / length - 1) > PINNED_TOLERANCE else None


def _count(metrics: Metrics, grade: Grade) -> int:
    return metrics.replies.get(str(grade), 0)
