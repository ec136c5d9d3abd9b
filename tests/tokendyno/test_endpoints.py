"""--endpoint messages and --endpoint responses, on servers that have no other route."""

from pathlib import Path

import pytest

from harness.mock.behaviour import Behaviour
from harness.mock.process import mock_server
from harness.results.folder import load_results
from tests.workloads.logs import AGENT, COMPLETION, IMAGE, PLAIN, TOOLS, write_log

ONCE = ["--concurrency", "2", "--requests", "4", "--repeats", "1", "--no-telemetry", "--out", "run"]


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    monkeypatch.setattr("tokendyno.commands.running.write_report", lambda folder: folder)


@pytest.fixture(scope="module")
def mock():
    with mock_server() as server:
        yield server


def only(endpoint):
    return Behaviour(ttft_ms=1, itl_ms=1, routes=(f"/v1/{endpoint}",), log_bodies=True)


@pytest.mark.parametrize("endpoint", ["messages", "responses"])
@pytest.mark.slow
def test_every_kind_of_workload_runs(cli, mock, tmp_path, endpoint):
    mock.behave(only(endpoint))
    logs = {
        "trace": [{"timestamp": 0, "input_length": 30, "output_length": 4, "tenant": "a"}] * 4,
        "sessions": [{"session_id": n // 2, "isl": 20 + 9 * n, "osl": 3} for n in range(4)],
        "dataset": [{"messages": [{"role": "system", "content": "Be brief."}, *PLAIN["messages"]]}],
        "bodies": [PLAIN, TOOLS, IMAGE, COMPLETION],
    }
    for name, records in logs.items():
        write_log(tmp_path, records, name)
    workloads = [*(f"{name} output_cap=4" for name in logs), "images image_size=16 output_len=3"]
    ended = cli(
        *("bench", "--engine", f"a={mock.url}", "--engine", f"b={mock.url}/v1/{endpoint}"),
        *("--endpoint", endpoint, *ONCE, *(f"--workload={each}" for each in workloads)),
    )
    results = load_results(Path("run"))
    assert ended.code == 0 and len(results.cells) == 2 * len(workloads)
    assert all(cell.requests_ok == cell.ttft_ms.count == 4 for cell in results.cells)
    assert [check.agrees for check in results.agreement] == [True]
    assert f"that were rewritten for /v1/{endpoint}: 4." in str(results.environment)
    picture = {"messages": "'media_type': 'image/jpeg'", "responses": "'type': 'input_image'"}
    assert picture[endpoint] in str(mock.log()[-1].body)


def test_a_log_of_messages_requests_needs_no_flag(cli, mock, tmp_path):
    mock.behave(only("messages"))
    agent = AGENT | {"max_tokens": 4}
    log = write_log(tmp_path, [agent, PLAIN] * 2)
    assert cli("bench", "--engine", mock.url, "--workload", log, *ONCE).code == 0
    (cell,) = load_results(Path("run")).cells
    assert (cell.requests_ok, cell.replies) == (4, {"cut_off": 2})
    assert agent | {"model": "mock", "stream": True} in [served.body for served in mock.log()]


def test_a_server_that_refuses_ignore_eos_on_messages_is_not_sent_it(cli, mock):
    mock.behave(Behaviour(ttft_ms=1, itl_ms=1, refuse=("ignore_eos", "stream_options")))
    work = ("--endpoint", "messages", "--input-len", "20", "--output-len", "4")
    assert cli("bench", "--engine", mock.url, *work, *ONCE).code == 0
    (notes,) = (engine.notes for engine in load_results(Path("run")).environment.engines)
    assert "refuses ignore_eos" in " ".join(notes)


def test_the_wrong_endpoint_is_refused_with_the_others_named(cli, mock):
    mock.behave(only("messages"))
    ended = cli("bench", "--engine", mock.url, "--endpoint", "chat", *ONCE)
    assert ended.code == 2 and "or messages or" in " ".join(ended.err.split())


@pytest.mark.llamacpp
@pytest.mark.parametrize(("log", "endless"), [([PLAIN], True), ([PLAIN, AGENT], False)])
def test_llama_server_keeps_its_end_token_if_a_tool_call_needs_it(cli, tmp_path, log, endless):
    work = ("--endpoint", "messages", "--workload", write_log(tmp_path, log))
    ended = cli("bench", "--engine", "llamacpp", "--model", "synthetic:tiny", *work, "--dry-run")
    assert ended.code == 0 and ("--ignore-eos" in ended.out) == endless
