"""What a resumed run measures again, and what it refuses to mix in."""

import pytest
from msgspec.structs import replace

from harness.conditions import conditions_of, differences
from harness.mock.behaviour import Behaviour
from harness.results.findings import Finding, Severity, Verdict
from harness.results.folder import load_results, save_results
from harness.run.resume import refuse_to_mix
from reports.render import markdown
from reports.views.report import run_document
from tests.harness.run.runs import bench
from tests.reports.samples import cell, engine, results
from tokendyno_errors import UsageError


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_url_that_now_serves_another_model_is_refused_and_no_file_changes(
    tmp_path, servers, engines
):
    def serve(model):
        servers[0].behave(Behaviour(ttft_ms=2, itl_ms=1, model=model))

    flags = {"warmup": 0, "agreement": True}
    serve("big")
    (record,) = bench(tmp_path, engines[:1], **flags).environment.engines
    assert (record.conditions.model, record.conditions.hardware.cpu) == ("big", "unknown")

    before = files_in(tmp_path)
    serve("small")
    with pytest.raises(UsageError, match="the model was big for a, and is now small"):
        bench(tmp_path, engines[:1], resume=True, repeats=2, **flags)
    assert files_in(tmp_path) == before


def test_a_server_that_was_down_in_between_is_still_held_to_its_model(
    tmp_path, servers, engines, monkeypatch
):
    async def down(*_):
        raise UsageError("It is down.")

    bench(tmp_path, engines[:1], warmup=0)
    with monkeypatch.context() as patch:
        patch.setattr("harness.run.server_group.start", down)
        failed = bench(tmp_path, engines[:1], warmup=0, resume=True, repeats=2)
    assert failed.environment.engines[0].error == "It is down."
    servers[0].behave(Behaviour(model="other"))
    with pytest.raises(UsageError, match="was mock for a, and is now other"):
        bench(tmp_path, engines[:1], warmup=0, resume=True, repeats=2)


def test_cells_that_we_spoiled_are_measured_again_and_the_engines_own_faults_stand(
    tmp_path, engines
):
    faults = [
        ("worker_lost", Severity.INVALID),
        ("send_lag", Severity.INVALID),
        ("short_output", Severity.INVALID),
        ("send_lag", Severity.SUSPECT),
    ]
    first = bench(tmp_path, engines[:1], warmup=0, repeats=len(faults))
    marked = [
        replace(each, findings=(Finding(code=code, severity=severity, message=""),))
        for each, (code, severity) in zip(first.cells, faults, strict=True)
    ]
    # The client's own machine is no condition of a running server.
    moved = replace(first.environment, cpu="Another client's")
    save_results(tmp_path, replace(first, cells=tuple(marked), environment=moved))

    resumed = bench(tmp_path, engines[:1], warmup=0, repeats=len(faults), resume=True)
    assert list(resumed.cells[:2]) == marked[2:]
    again = [(each.repeat, each.verdict is Verdict.INVALID) for each in resumed.cells[2:]]
    assert again == [(0, False), (1, False)]
    assert load_results(tmp_path).complete


def test_an_engine_that_we_start_may_get_more_slots_but_not_another_version(tmp_path):
    def run(version="0.11", slots="8"):
        record = engine("a", version=version, settings={"slots": slots})
        return results([cell("a", 8, 100)], [record])

    refuse_to_mix(tmp_path, run(), run(slots="64"), "a")
    with pytest.raises(UsageError, match=r"was 0\.11 for a, and is now 0\.12"):
        refuse_to_mix(tmp_path, run(), run(version="0.12"), "a")


def test_a_body_is_among_the_conditions_whether_a_workload_or_an_engine_adds_it(tmp_path, servers):
    def measure(top_p, **flags):
        engines = [
            {"label": "plain", "url": servers[0].url},
            {"label": "seeded", "url": servers[1].url, "body": {"seed": 7}},
        ]
        workloads = [
            {"name": "fixed", "label": "greedy"},
            {"name": "fixed", "label": "top-p", "body": {"top_p": top_p}},
        ]
        return bench(tmp_path, engines, workloads=workloads, warmup=0, **flags)

    found = measure(0.9)
    greedy, sampled = found.workloads
    assert (greedy.hash, greedy.body, sampled.body) == (sampled.hash, "none", '{"top_p": 0.9}')
    plain, seeded = (conditions_of(found, label) for label in ("plain", "seeded"))
    assert len(set(plain.requests.values())) == 2
    certain = [str(each) for each in differences(plain, seeded) if each.certain]
    assert certain == ['settings (body): none, against {"seed": 7}']
    report = markdown.render(run_document(found))
    assert "The engines differ in body" in report and "each with {" in report
    with pytest.raises(UsageError, match="the body of top-p was"):
        measure(0.5, concurrency=3, resume=True)
