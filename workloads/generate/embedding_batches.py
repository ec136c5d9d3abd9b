"""Turns a workload's prompts into requests for embeddings, with several inputs per request."""

from collections.abc import Sequence

from tokendyno_errors import WorkloadError
from workloads.body import Body, as_json
from workloads.request import Request


def batched(prompts: Sequence[Request], size: int) -> list[Request]:
    """Group consecutive prompts into batches, each of which arrives with its first prompt."""
    if all(prompt.inputs for prompt in prompts) and size == 1:
        return list(prompts)
    if any(prompt.images or (prompt.body and not prompt.inputs) for prompt in prompts):
        raise WorkloadError(
            "Pictures and the bodies of chats cannot be embedded. To embed the text of a log, add "
            "bodies=text to the workload."
        )
    if any(prompt.inputs for prompt in prompts):
        raise WorkloadError("These requests are batches of inputs already. Leave out batch_size.")
    return [_batch(prompts[start : start + size]) for start in range(0, len(prompts), size)]


def _batch(prompts: Sequence[Request]) -> Request:
    first, body = prompts[0], None
    if first.own_text is not None:
        texts = [prompt.own_text for prompt in prompts]
        body = Body(route="embeddings", json=as_json({"input": texts}))
    return Request(
        input_tokens=sum(prompt.input_tokens for prompt in prompts),
        output_tokens=0,
        arrival_s=first.arrival_s,
        tenant=first.tenant,
        request_class=first.request_class,
        body=body,
        inputs=tuple(prompt.input_tokens for prompt in prompts),
    )
