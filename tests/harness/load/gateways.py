"""A model's true timeline, and what gateways make of it on its way. No server and no clock."""

import json
from dataclasses import dataclass, field, replace

from harness.load.client import MARK
from harness.load.encoder import Encoder
from harness.load.raw_reply import RawReply
from harness.load.recorder import Recorder
from harness.load.records import Header, WorkerHealth
from harness.load.schedule import Schedule
from harness.load.spec import Load
from harness.load.target import Target
from harness.load.worker_commands import Expected
from harness.metrics.compute import measure
from harness.verdict.judge import judge, verdict_of
from tests.harness.load.loadgen import fixed

MS = 1_000_000
RELAY_MS = 0.02  # What it takes to pass one event on.


@dataclass(frozen=True)
class Reply:
    chunks: list  # The time in ms and the delta of each.
    usage: dict | None
    ended_ms: float  # When the finish reason is sent,
    done_ms: float  # and the usage and [DONE].
    fields: dict = field(default_factory=dict)


def generated(ttft_ms, tpot_ms, pieces):
    chunks = [(ttft_ms + place * tpot_ms, piece) for place, piece in enumerate(pieces)]
    chunks = [(at, {"content": each} if isinstance(each, str) else each) for at, each in chunks]
    usage = {"prompt_tokens": 16, "completion_tokens": len(pieces)}
    return Reply(chunks, usage, chunks[-1][0], chunks[-1][0])


def _blocks(reply, size):
    return [reply.chunks[start : start + size] for start in range(0, len(reply.chunks), size)]


def buffering(reply, size, spare_first=False):
    """Holds events back, and lets them go `size` at a time."""
    chunks = [(block[-1][0], delta) for block in _blocks(reply, size) for _, delta in block]
    return replace(reply, chunks=reply.chunks[:1] + chunks[1:] if spare_first else chunks)


def flushing(reply, interval_ms):
    """Lets go of what it holds at set times, and when the reply ends."""
    times = (min(-(-at // interval_ms) * interval_ms, reply.ended_ms) for at, _ in reply.chunks)
    deltas = (delta for _, delta in reply.chunks)
    return replace(reply, chunks=list(zip(times, deltas, strict=True)))


def merging(reply, size):
    chunks = [
        (block[-1][0], {"content": "".join(delta["content"] for _, delta in block)})
        for block in _blocks(reply, size)
    ]
    return replace(reply, chunks=chunks)


def padding(reply, count, until_ms):
    empty = [(until_ms * place / count, {"content": ""}) for place in range(count)]
    return replace(reply, chunks=sorted(empty + reply.chunks, key=lambda chunk: chunk[0]))


def hiding(reply, count, declared):
    details = {"completion_tokens_details": {"reasoning_tokens": count}} if declared else {}
    return replace(reply, chunks=reply.chunks[count:], usage=reply.usage | details)


def lingering(reply, delay_ms, before_finish):
    ended_ms = reply.ended_ms + delay_ms * before_finish
    return replace(reply, ended_ms=ended_ms, done_ms=reply.done_ms + delay_ms)


def miscounting(reply, factor):
    claimed = int(reply.usage["completion_tokens"] * factor)
    return replace(reply, usage=reply.usage | {"completion_tokens": claimed})


def event(**body):
    return b"data: %b\n\n" % json.dumps(body).encode()


def reads_of(reply):
    """The time in ms and the bytes of each write."""
    reads = [(0, event(choices=[{"delta": {"role": "assistant", "content": ""}}]))]
    reads += [(at, event(choices=[{"delta": delta}])) for at, delta in reply.chunks]
    reads.append((reply.ended_ms, event(choices=[{"delta": {}, "finish_reason": "length"}])))
    ending = event(choices=[], usage=reply.usage, **reply.fields) + b"data: [DONE]\n\n"
    return [*reads, (reply.done_ms, ending)]


class Seen:
    """What the client makes of these requests' reads, sent one after another."""

    def __init__(self, folder, requests, workload=None, lag_ms=0.0, **target):
        workload = workload or fixed(1, output_tokens=10_000, ignore_eos=False)
        target = Target(url="http://127.0.0.1", model="m", endpoint="chat", **target)
        load = Load(concurrency=1, requests=len(requests))
        schedule = Schedule(workload, load)
        encoder = Encoder(target, workload, schedule, "nonce")
        recorder, now_ns = Recorder(folder, target, workload, encoder), MS
        for index, reads in enumerate(requests):
            trace = RawReply(index, Expected("chat", True, 0, False), now_ns, now_ns, status=200)
            for at_ms, data in reads:
                now_ns = max(trace.sent_ns + int(at_ms * MS), now_ns + int(RELAY_MS * MS))
                trace.body += data
                trace.marks += MARK.pack(now_ns, len(trace.body))
            trace.end_ns = now_ns
            recorder.add([trace.result()], 0, 0)
        worker = WorkerHealth(host="here", loop_lag_ms=lag_ms / 4, max_loop_lag_ms=lag_ms)
        header = Header(
            load=load,
            start_ns=MS,
            end_ns=now_ns,
            streams=1,
            chat=True,
            exact_prompts=encoder.exact,
            ignore_eos=False,
            intended_reuse=None,
            workers=(worker,),
        )
        self.records = recorder.finish(header, schedule)
        self.metrics = measure(self.records)
        self.findings = {each.code: each for each in judge(self.records, self.metrics)}
        self.verdict = verdict_of(self.findings.values())
