"""Records written out by hand, so that metrics and rules are tested with no server and no clock."""

import numpy as np

from harness.load.records import CHUNK, REQUEST, UNKNOWN, Header, Records, WorkerHealth
from harness.load.spec import Load

MS = 1_000_000


def request(sent_ms, ttft_ms=50, gaps_ms=(10,) * 9, *, due_ms=None, **columns):
    """A row and the times of its chunks. With no ttft_ms, no token came."""
    times_ms = [] if ttft_ms is None else np.cumsum([sent_ms + ttft_ms, *gaps_ms]).tolist()
    tokens = len(times_ms)
    row = {
        "status": 200,
        "choices": 1,
        "grade": UNKNOWN,
        "due_ns": (sent_ms if due_ms is None else due_ms) * MS,
        "sent_ns": sent_ms * MS,
        "first_token_ns": times_ms[0] * MS if tokens else UNKNOWN,
        "last_token_ns": times_ms[-1] * MS if tokens else UNKNOWN,
        "end_ns": times_ms[-1] * MS if tokens else UNKNOWN,
        "asked_input_tokens": 100,
        "asked_output_tokens": tokens,
        "input_tokens": 100,
        "output_tokens": tokens,
    }
    return row | columns, times_ms


def records_of(requests, load=None, **header):
    load = load or Load(concurrency=1)
    rows, chunks = np.zeros(len(requests), REQUEST), []
    for index, (row, times_ms) in enumerate(requests):
        for column, value in {"request": index, **row}.items():
            rows[index][column] = value
        chunks += [(index, 0, 1, time_ms * MS) for time_ms in times_ms]
    header = {
        "streams": load.concurrency or 0,
        "workers": (WorkerHealth(host="here", cpu_s=0.2, wall_s=2.0, loop_lag_ms=0.1),),
        "tenants": ("",),
        "classes": ("",),
        **header,
    }
    end_ns = int(rows["end_ns"].max())
    return Records(
        Header(load=load, start_ns=0, end_ns=end_ns, **header), rows, np.array(chunks, CHUNK)
    )


def closed_loop(streams=4, rounds=30, **columns):
    """Each request takes 140 ms."""
    return [request(140 * turn, **columns) for turn in range(rounds) for _ in range(streams)]
