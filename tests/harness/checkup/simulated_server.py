"""A batching server in virtual time, and a whole checkup of it."""

import random
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from harness.checkup import probes
from harness.checkup.decide import Allowance, Ask, Planner, conclude, room_of
from harness.checkup.faults import Evidence
from harness.checkup.ramp import Ramp
from harness.engines.registry import adapter_of
from harness.load.records import CHUNK, REQUEST, UNKNOWN, Header, Records
from harness.load.spec import Load
from harness.protocols.outcome import Outcome
from harness.results.checkup import Checkup
from harness.results.engines import EngineRecord
from harness.results.findings import Verdict
from harness.results.run import Cell
from harness.run.cells import Circumstances, assess


@dataclass(frozen=True)
class Server:
    kind: str = "ref"
    step_s: float = 0.03
    decode_s: float = 0.004  # Per running request.
    prefill_s: float = 0.002  # Per prompt token.
    slots: int = 10_000
    kv_tokens: int = 10**9
    chunk: int = 512
    caches: bool = True
    counts_cached: bool = True
    static: bool = False
    context: int = 8192
    tells_slots: bool = False
    noise: float = 0.0  # The spread of each step's time, with a long freeze now and then.

    @property
    def record(self):
        settings = {"context": str(self.context), "prompts": "token ids"}
        told = {"slots": str(self.slots)} if self.tells_slots else {}
        return EngineRecord(label="server", kind=self.kind, settings=settings | told)

    def serve(self, workload, streams, chance):
        requests = workload.requests
        rows = np.full(len(requests), UNKNOWN, REQUEST)
        unsent, waiting, running, cached = list(range(len(requests))), [], {}, set()
        times, now = [[] for _ in requests], 1.0
        while unsent or waiting or running:
            while unsent and len(waiting) + len(running) < streams:
                waiting.append(at := unsent.pop(0))
                rows["sent_ns"][at] = rows["due_ns"][at] = now * 1e9
            is_open = not (self.static and running)
            while waiting and is_open and len(running) < self.slots:
                request = requests[waiting[0]]
                if sum(requests[at].total_tokens for at in (*running, waiting[0])) > self.kv_tokens:
                    break
                hit = sum(request.block_tokens) * (self.caches and request.blocks in cached)
                cached.add(request.blocks)
                rows["cached_tokens"][waiting[0]] = hit if self.counts_cached else UNKNOWN
                running[waiting.pop(0)] = request.input_tokens - hit
                # A static batch starts with whatever has come, and its streams come one by one.
                is_open = not (self.static and len(running) >= streams / 2)
            budget = self.chunk
            for at, left in running.items():
                running[at], budget = max(left - budget, 0), max(budget - left, 0)
            ready = [at for at, left in running.items() if not left]
            took = self.step_s + len(ready) * self.decode_s + (self.chunk - budget) * self.prefill_s
            now += took * chance.lognormvariate(0, self.noise)
            now += 20 * self.step_s * (chance.random() < self.noise / 50)
            for at in ready:
                times[at].append(round(now * 1e9))
                if len(times[at]) == requests[at].output_tokens:
                    del running[at]
        return _records(rows, times, requests, streams)


def _records(rows, times, requests, streams):
    rows["request"] = range(len(rows))
    rows["outcome"], rows["status"], rows["choices"] = Outcome.OK, 200, 1
    rows["tenant"] = rows["request_class"] = rows["hidden_tokens"] = rows["retokenised"] = 0
    rows["first_token_ns"] = [own[0] for own in times]
    rows["last_token_ns"] = rows["end_ns"] = rows["finished_ns"] = [own[-1] for own in times]
    rows["input_tokens"] = rows["asked_input_tokens"] = [r.input_tokens for r in requests]
    rows["output_tokens"] = rows["asked_output_tokens"] = [r.output_tokens for r in requests]
    chunks = np.array([(at, 0, 1, ns) for at, own in enumerate(times) for ns in own], CHUNK)
    header = Header(
        load=Load(concurrency=streams, requests=len(rows)),
        start_ns=10**9,
        end_ns=int(rows["end_ns"].max()),
        streams=streams,
        tenants=("",),
        classes=("",),
    )
    return Records(header, rows, chunks)


def check_up(server, budget_s=300.0, token_limit=1_000_000, seed=0):
    """Return the conclusion, the ramp's cells and the seconds that it all took."""
    adapter, chance = adapter_of(server.kind), random.Random(seed)
    cells, trials, spent_s, tokens = [], {}, 0.0, 0
    ask = Ask(probes.first_requests())
    while ask:
        records = server.serve(ask.workload, ask.streams, chance)
        blank = Cell(
            engine="server",
            workload=ask.workload.name,
            concurrency=ask.streams,
            rate=None,
            repeat=ask.repeat,
            verdict=Verdict.VALID,
        )
        cell, failures = assess(blank, records, None, Circumstances(engine=server.record))
        assert not failures
        spent_s, tokens = spent_s + cell.duration_s, tokens + cell.input_tokens + cell.output_tokens
        if ask.is_probe:
            trials.setdefault(cell.workload, []).append(probes.Trial(cell, records))
        else:
            cells.append(cell)
        seen = Evidence(server.record, Ramp(cells), trials)
        if not cells:
            size = probes.request_size(seen.pace, budget_s, room_of(server.record))
        allowance = Allowance(budget_s, budget_s - spent_s, token_limit - tokens)
        workload = probes.ramp_request(*size)
        planner = Planner(seen, seen.pace, workload, allowance, adapter.prefill_chunk)
        ask = planner.next()
    start = Checkup(engine="server", budget_s=budget_s, token_limit=token_limit)
    return replace(conclude(start, seen, adapter, planner), tokens_sent=tokens), cells, spent_s
