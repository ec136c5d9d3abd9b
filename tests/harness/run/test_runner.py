"""What a chooser can ask of the runner, and how a run ends when it is interrupted."""

import asyncio
import itertools
import os
import signal

import pytest
from msgspec.structs import replace

import tokendyno
from harness.plan.reading import make_plan
from harness.plan.schedule import PlannedCell, make_schedule, step_maker
from harness.run.journal import Journal, Setup
from harness.run.runner import run
from harness.run.server import REST_POLLS, Server
from tests.harness.run.runs import SMALL, bench, children_with, started_mock


def test_a_chooser_may_bring_its_own_engines_and_loads_and_resumes_by_asking_again(tmp_path):
    plan = make_plan(flags=SMALL | {"engines": [started_mock("plain", "--model=plain")]})
    schedule = make_schedule(plan)
    (plain,), (planned,) = plan.engines, plan.workloads
    tuned = replace(plain, label="tuned", flags=(*plain.flags[:-1], "--model=tuned"))
    longer = replace(planned, spec=replace(planned.spec, label="probe", output_len="9"))
    probe = step_maker(plan).make(longer, longer.at(concurrency=1))
    loaded = []

    async def choose(runner):
        for cell in PlannedCell(plain, schedule.steps[0]), PlannedCell(tuned, probe):
            await runner.measure(cell)
            loaded.append([bool(children_with(f"--model={name}")) for name in ("plain", "tuned")])

    results, _ = run(schedule, choose, Setup(tmp_path))
    assert [(cell.engine, cell.output_tokens) for cell in results.cells] == [
        ("plain", 20),
        ("tuned", 36),
    ]
    assert [record.label for record in results.environment.engines] == ["plain", "tuned"]
    assert [record.name for record in results.workloads] == ["11 in / 5 out", "probe"]
    assert run(schedule, choose, Setup(tmp_path, resume=True))[0].cells == results.cells
    assert loaded == [[True, False], [False, True], [False, False], [False, False]]


def test_an_interrupt_in_a_notebook_stops_the_engines_and_the_run_resumes(tmp_path, monkeypatch):
    add_cell = Journal.add_cell

    def interrupt_after(journal, cell):
        add_cell(journal, cell)
        if cell.repeat == 0:
            os.kill(os.getpid(), signal.SIGINT)

    async def notebook_cell():
        engines = [started_mock("mock", "--model=notebook")]
        with pytest.raises(KeyboardInterrupt):
            tokendyno.run(out=tmp_path, engines=engines, **SMALL | {"repeats": 1000})

    monkeypatch.setattr(Journal, "add_cell", interrupt_after)
    asyncio.run(notebook_cell())
    assert not children_with("--model=notebook")
    done = tokendyno.load(tmp_path).results.cells
    assert 1 <= len(done) < 1000
    resumed = tokendyno.run(out=tmp_path, resume=True, repeats=len(done) + 1).results
    assert resumed.cells[:-1] == done and resumed.cells[-1].requests_ok == 4


def test_an_engine_comes_to_rest_before_another_takes_its_turn(tmp_path, engines, monkeypatch):
    rested = []

    async def note(server):
        rested.append(server.spec.label)

    monkeypatch.setattr(Server, "come_to_rest", note)
    order = [cell.engine for cell in bench(tmp_path, engines, repeats=3).cells]
    assert order == list("abbaab")
    assert rested == list("aba")


@pytest.mark.parametrize(("busy_polls", "polls"), [(0, 1 + 1), (3, 4 + 1), (99, REST_POLLS)])
def test_the_wait_for_rest_lasts_while_the_cpu_is_used_and_is_not_repeated_in_vain(
    tmp_path, engines, monkeypatch, busy_polls, polls
):
    readings = itertools.count()

    def cpu_seconds(processes):
        return min(next(readings), 2 * busy_polls)

    async def rest_twice(runner):
        server = await runner.servers.ready_for(PlannedCell(plan.engines[0], schedule.steps[0]))
        await server.come_to_rest()
        await server.come_to_rest()

    monkeypatch.setattr("harness.run.server.cpu_seconds", cpu_seconds)
    plan = make_plan(flags=SMALL | {"engines": engines[:1]})
    schedule = make_schedule(plan)
    run(schedule, rest_twice, Setup(tmp_path))
    assert next(readings) == 2 * polls
