"""The chooser of `bench URL`, which sends the loads that the checkup's planner asks for."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from harness.budget import Budget, in_words
from harness.checkup import probes
from harness.checkup.decide import Allowance, Ask, Planner, conclude, room_of
from harness.checkup.faults import Evidence
from harness.checkup.options import BenchOptions
from harness.checkup.probes import Trial
from harness.checkup.ramp import Ramp, is_rate_limited, streams_of
from harness.engines.engine import StartError, start
from harness.engines.preflight import Preflight
from harness.engines.probe import probe_ignore_eos
from harness.load.records import read_records
from harness.load.spec import Load
from harness.plan.schedule import PlannedCell, Schedule, arrange, step_maker
from harness.plan.schema import Plan, PlannedWorkload
from harness.plan.steps import LoadStep
from harness.plan.tables import plan_text
from harness.progress import Progress
from harness.protocols import chat
from harness.protocols.registry import DEFAULT_ENDPOINT, Endpoint
from harness.results.checkup import Checkup
from harness.results.folder import PLAN, write_atomically
from harness.results.run import Cell
from harness.run.interrupts import run_to_end
from harness.run.runner import Runner
from harness.run.server import Server
from tokendyno_errors import PreflightError, UsageError
from workloads.spec import WorkloadSpec
from workloads.workload import Workload

PREFLIGHT_TOKENS = 2_000  # More than the handshake, preflight and the first requests take.
ROW = "{:>7}  {:>12}  {:>9}  {:>8}  {:>9}  {}"


def announcement(checkup: Checkup) -> str:
    left = max(checkup.token_limit - checkup.tokens_sent, 0)
    return (
        f"Checking {checkup.engine} for {in_words(checkup.budget_s)} at most. This loads the "
        f"server, and uses at most {left:,} tokens, prompts and replies together. --budget and "
        "--token-limit change that."
    )


def plan_checker(options: BenchOptions) -> "Checker":
    """Ask the server which requests it takes, and plan the checkup's first ones."""
    assert options.checkup
    plan = replace(options.asked.plan(), agreement=False, repeats=1, extra_repeats=0)
    planned = replace(plan.workloads[0], warmup=0)
    endpoints = [planned.endpoint]
    if planned.endpoint == DEFAULT_ENDPOINT and not options.asked.flags.get("endpoint"):
        endpoints.append(chat.PROTOCOL.name)
    own = None
    if options.checkup.own_workload:
        own = step_maker(plan).make(planned, planned.at(concurrency=1)).workload
    if options.checkup.tokens_sent + _preflight_tokens(own) > options.checkup.token_limit:
        raise UsageError("The token limit leaves nothing to send. Give a higher --token-limit.")
    endpoint, ignore_eos = run_to_end(_handshake(plan, planned, endpoints, options.budget))
    planned = replace(planned, endpoint=endpoint)
    plan = replace(plan, workloads=(replace(plan.workloads[0], endpoint=endpoint),))
    first = replace(probes.first_requests(), ignore_eos=ignore_eos)
    schedule = _schedule(plan, _step(plan, planned, Ask(first)))
    return Checker(schedule, options.budget, options.checkup, own)


def _preflight_tokens(own: Workload | None) -> int:
    """Bound what is sent before the ramp. Preflight may try a workload's longest request."""
    return PREFLIGHT_TOKENS + (own.longest_context if own else 0)


def _schedule(plan: Plan, step: LoadStep) -> Schedule:
    return arrange(step_maker(plan), [step])


def _step(plan: Plan, planned: PlannedWorkload, ask: Ask) -> LoadStep:
    load = Load(
        concurrency=ask.streams,
        requests=len(ask.workload.requests),
        timeout_s=planned.timeout,
        seed=plan.seed,
        # One worker sends a probe's requests in their order.
        workers=1 if ask.is_probe else plan.workers,
    )
    return LoadStep(planned, ask.workload, load)


async def _handshake(
    plan: Plan, planned: PlannedWorkload, endpoints: list[Endpoint], budget: Budget
) -> tuple[Endpoint, bool]:
    """Find the first endpoint that the server takes, and whether it honours ignore_eos there."""
    spec, workload = plan.engines[0], probes.first_requests()
    spec = replace(spec, body=spec.body | planned.body)
    limits = _schedule(plan, _step(plan, planned, Ask(workload))).limits
    try:
        async with asyncio.timeout(budget.for_load_s):
            engine = await start(spec, limits, Path())  # A running server has no log here.
            refusals = []
            for endpoint in endpoints:
                check = Preflight(engine, workload, endpoint)
                try:
                    await check.dialect()
                except PreflightError as refusal:
                    refusals.append(refusal)
                    continue
                if not check.target.sends_ignore_eos:
                    return endpoint, False
                tried = await probe_ignore_eos(engine, check.target)
                # One probe cannot show that an unknown server never ends a reply early.
                return endpoint, tried.worked and not tried.stopped and engine.takes_token_ids
            raise refusals[0]
    except StartError as error:
        raise UsageError(str(error)) from None
    except TimeoutError:
        raise UsageError(
            f"{spec.label} did not answer two short requests within the budget of "
            f"{in_words(budget.total_s)}. If it is only slow, give a longer --budget."
        ) from None


@dataclass
class Checker:
    schedule: Schedule
    budget: Budget
    checkup: Checkup
    own_workload: Workload | None

    async def choose(self, runner: Runner) -> None:
        journal, (first,) = runner.journal, self.schedule.steps
        runner.announces_cells = False
        self._count(runner, _preflight_tokens(self.own_workload))
        journal.tell(Progress(stage="starting", left_s=self.budget.left_s))
        server = await runner.servers.ready_for(PlannedCell(self.schedule.engines[0], first))
        if obstacle := server.obstacle(first):
            raise UsageError(obstacle)
        self._tell(runner, ROW.format("streams", "output tok/s", "TTFT ms", "TPOT ms", "left", ""))
        for cell in journal.results.cells:
            self._show(runner, cell)

        # What a 429 stopped is measured again on a resume.
        journal.change(
            cells=tuple(filter(_is_kept, journal.results.cells)),
            checkup_probes=tuple(filter(_is_kept, journal.results.checkup_probes)),
        )
        planner = self._conclude(runner, server)
        ask = planner.next() if planner else Ask(first.workload)
        while ask and not server.down:
            if planner:
                self._count(runner, planner.pace.tokens(ask.workload))
            if not await self._send(runner, server, ask):
                break
            planner = self._conclude(runner, server)
            ask = planner.next() if planner else None
        journal.set_engine(server.up.record)
        self._conclude(runner, server)
        self._write_plan(runner)

    def _count(self, runner: Runner, tokens: int) -> None:
        """Count tokens before they are sent, so that a dropped load is counted too."""
        self.checkup = replace(self.checkup, tokens_sent=self.checkup.tokens_sent + tokens)
        runner.journal.change(checkup=self.checkup)

    async def _send(self, runner: Runner, server: Server, ask: Ask) -> bool:
        """Measure one load, and return whether it ended in time. A probe is kept apart."""
        journal, (first,) = runner.journal, self.schedule.steps
        made_up = ask.is_probe or not self.own_workload
        if made_up:
            ask = ask._replace(workload=replace(ask.workload, ignore_eos=first.workload.ignore_eos))
        step = _step(self.schedule.plan, first.planned, ask)
        if not made_up:
            await server.check([step])
            if refusal := server.refusals.get(step.workload.name):
                raise PreflightError(refusal)
        # The made-up requests differ only in length, so one preflight serves them all.
        target = server.target(first if made_up else step)
        server.targets[step.workload.name] = replace(target, stops_at_rate_limit=True)
        planned = PlannedCell(server.spec, step, ask.repeat)
        cell = await runner.measure_within(planned, self.budget.for_load_s)
        results = journal.results
        if cell and ask.is_probe:
            journal.change(cells=results.cells[:-1], checkup_probes=(*results.checkup_probes, cell))
        elif cell:
            self._show(runner, cell)
        used = {each.workload for each in journal.results.cells}
        journal.change(workloads=tuple(each for each in results.workloads if each.name in used))
        return cell is not None

    def _conclude(self, runner: Runner, server: Server) -> Planner | None:
        """Store what is known so far, and return the planner of the next load."""
        journal, adapter = runner.journal, server.up.adapter
        trials: dict[str, list[Trial]] = {}
        for cell in journal.results.checkup_probes:
            if cell.folder:
                records = read_records(journal.folder / cell.folder)
                trials.setdefault(cell.workload, []).append(Trial(cell, records))
        seen = Evidence(server.up.record, Ramp(journal.results.cells), trials)
        planner, checkup = None, self.checkup
        if pace := seen.pace:
            size = probes.request_size(pace, checkup.budget_s, room_of(seen.engine))
            size = checkup.input_len or size[0], checkup.output_len or size[1]
            if not self.own_workload:
                checkup = replace(checkup, input_len=size[0], output_len=size[1])
            tokens = checkup.token_limit - checkup.tokens_sent
            allowance = Allowance(checkup.budget_s, self.budget.for_load_s, tokens)
            workload = self.own_workload or probes.ramp_request(*size)
            planner = Planner(seen, pace, workload, allowance, adapter.prefill_chunk)
        self.checkup = conclude(checkup, seen, adapter, planner)
        if server.down:
            self.checkup = replace(self.checkup, ended="the server went down")
        journal.change(checkup=self.checkup)
        return planner

    def _show(self, runner: Runner, cell: Cell) -> None:
        figures = (cell.output_tokens_per_s, cell.ttft_ms.p50, cell.tpot_ms.p50)
        written = ("–" if figure is None else f"{figure:,.1f}" for figure in figures)
        fault = next((each.code.replace("_", " ") for each in cell.faults), "")
        self._tell(
            runner, ROW.format(streams_of(cell), *written, in_words(self.budget.left_s), fault)
        )

    def _tell(self, runner: Runner, row: str) -> None:
        runner.journal.tell(Progress(stage="", note=row.rstrip(), left_s=self.budget.left_s))

    def _write_plan(self, runner: Runner) -> None:
        """Make the run's plan state the ramp, so that it can be sent again after a change."""
        plan, journal, checkup = self.schedule.plan, runner.journal, self.checkup
        if not (streams := tuple(map(streams_of, Ramp(journal.results.cells).levels))):
            return
        planned = replace(
            plan.workloads[0], concurrency=streams, requests=None, requests_per_stream=2
        )
        if not self.own_workload:
            ignore_eos = None if self.schedule.steps[0].workload.ignore_eos else False
            lengths = {"input_len": checkup.input_len, "output_len": checkup.output_len}
            planned = replace(planned, spec=replace(WorkloadSpec(ignore_eos=ignore_eos), **lengths))
        text = plan_text(replace(plan, workloads=(planned,)), journal.folder)
        write_atomically(journal.folder / PLAN, text.encode(errors="replace"))


def _is_kept(cell: Cell) -> bool:
    return cell.requests_ok > 0 and not is_rate_limited(cell)
