"""Logs of bodies, embeddings and speculation, from the command line to the report."""

import asyncio
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness.engines.client import Response
from harness.engines.preflight import check_support
from harness.load.target import Target
from harness.mock.behaviour import Behaviour
from harness.mock.process import mock_server
from harness.models.synthetic import EOS_ID
from harness.results.folder import load_results
from tests.workloads.logs import EMBEDDING, IMAGE, PLAIN, RESPONSE, SCHEMA, TOOLS, write_log
from tests.workloads.samples import load

ONCE = ["--concurrency", "1", "--repeats", "1", "--no-telemetry", "--out", "run"]
TEMPLATE = Path(__file__).with_name("tools.jinja")


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    monkeypatch.setattr("tokendyno.commands.running.write_report", lambda folder: folder)


@pytest.fixture(scope="module")
def mock():
    with mock_server() as server:
        yield server


def words(text):
    return " ".join(text.split())


def test_refused_features_are_told_before_the_load_and_group_the_failures(cli, mock, tmp_path):
    mock.behave(
        Behaviour(
            ttft_ms=1, itl_ms=0, refuse=("tools", "image_url"), routes=("/v1/chat/completions",)
        )
    )
    log = write_log(tmp_path, [PLAIN, TOOLS, IMAGE, TOOLS, RESPONSE])
    ended = cli("bench", "--engine", mock.url, "--workload", log, *ONCE, "--full")

    before_the_load = ended.err.partition("warming up")[0]
    refused = re.findall("It refuses (.*?), so", before_the_load)
    assert refused == ["tools", "image_url parts", "the responses route"]
    (cell,) = load_results(Path("run")).cells
    assert (cell.verdict, cell.requests_ok) == ("invalid", 1)
    assert {failure.cause: failure.count for failure in cell.failures} == {
        "HTTP 400 for tools": 2,
        "HTTP 400 for image_url parts": 1,
        "HTTP 404 for the responses route": 1,
    }
    assert "log.jsonl: model, stream, stream_options (4 of 5), ignore_eos (3 of 5)." in words(
        ended.out
    )


def test_engines_are_also_compared_on_the_requests_that_all_of_them_served(cli, mock, tmp_path):
    mock.behave(Behaviour(ttft_ms=1, itl_ms=0, refuse=("tools",)))
    log = write_log(tmp_path, [TOOLS, PLAIN, IMAGE, TOOLS])
    with mock_server(Behaviour(ttft_ms=1, itl_ms=0)) as other:
        engines = "--engine", f"strict={mock.url}", "--engine", f"full={other.url}"
        ended = cli("bench", *engines, "--workload", log, *ONCE)
        cli("bench", *engines, "--workload", log, *ONCE, "--resume")
    cells = load_results(Path("run")).cells
    assert [(cell.workload, cell.requests_ok, cell.requests_failed) for cell in cells] == [
        ("log.jsonl", 2, 2),
        ("log.jsonl", 4, 0),
        *[("log.jsonl (served by all)", 2, 0)] * 2,
    ]
    assert "leaves out 2 of 4 requests, because strict refuses tools." in words(ended.out)


def test_a_server_that_drops_the_tools_from_its_prompt_is_found_out(tmp_path):
    async def ask(protocol, fields, timeout_s):
        return Response(200, 'data: {"usage": {"prompt_tokens": 9}}')

    engine = SimpleNamespace(client=SimpleNamespace(ask=ask), note=lambda *_: None, patience_s=1)
    workload = load(write_log(tmp_path, [TOOLS]))
    support = asyncio.run(check_support(engine, workload, Target(url="", model="m")))
    assert not support.refused
    assert [warning[:34] for warning in support.warnings] == ["It leaves tools out of the prompt,"]


def test_embeddings_are_reported_and_gated_by_their_input(cli, mock):
    work = [
        "--endpoint",
        "embeddings",
        "--input-len",
        "8",
        "--batch-size",
        "1,2",
        "--requests",
        "2",
    ]
    mock.behave(Behaviour(ttft_ms=1, itl_ms=0))
    ended = cli("bench", "--engine", mock.url, *work, *ONCE, "--repeats", "3", "--full")
    assert ended.code == 0 and "8 in × 2 embedded" in ended.out and "inputs/s" in ended.out
    assert not re.search("TTFT|TPOT|ITL|output tok", ended.out)

    floor = ["--floor", "inputs_per_s=1e9"]
    ended = cli("gate", "--baseline", "run", "--candidate", "run", *floor)
    assert ended.code == 1 and "misses the floor" in ended.out
    assert "input_tokens_per_s" in ended.out and "output_tokens_per_s" not in ended.out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--endpoint", "embeddings", "--slo", "ttft.p99=1s"], "Embeddings have no ttft"),
        (["--endpoint", "embeddings", "--output-len", "4"], "leave out output_len"),
        (["--endpoint", "chat", "--batch-size", "4"], "only for the endpoint embeddings"),
    ],
)
def test_what_embeddings_cannot_have_is_refused(cli, mock, options, message):
    ended = cli("bench", "--engine", mock.url, *options)
    assert ended.code == 2 and message in words(ended.err)


@pytest.mark.parametrize(
    ("record", "setting"),
    [
        ({"custom_id": "1", "url": "/v1/chat/completions", "body": PLAIN}, "bodies=text"),
        ({"session_id": "a", "isl": 8, "osl": 2}, "session_column=none"),
    ],
)
def test_a_run_of_the_first_release_goes_on_with_the_requests_that_it_sent(
    cli, mock, tmp_path, record, setting
):
    """The setting reads the file as that release did, and is then struck from the run."""
    mock.behave(Behaviour(ttft_ms=1, itl_ms=0))
    log = write_log(tmp_path, [record] * 2)
    cli("bench", "--engine", mock.url, "--workload", f"{log} {setting} label=log.jsonl", *ONCE)
    plan, results = Path("run/plan.toml"), Path("run/results.json")
    plan.write_text(re.sub("(bodies|session_column) = .*\n", "", plan.read_text()))
    results.write_text(results.read_text().replace('"complete":true,', ""))
    own = shutil.copy(plan, "run/own.toml")

    for repeats, given in (("2", [own]), ("3", [own]), ("4", [])):
        assert cli("bench", *given, "--resume", "--out", "run", "--repeats", repeats).code == 0
    results = load_results(Path("run"))
    assert [cell.workload_hash for cell in results.cells] == [results.cells[0].workload_hash] * 4
    assert sum("frozen" in note for note in results.workloads[0].notes) == 1


@pytest.mark.llamacpp
def test_llama_server_calls_tools_fits_schemas_embeds_and_speculates(cli, tmp_path):
    # Random weights begin a call at once, and end as soon as the server's grammar lets them.
    calling = TOOLS | {"logit_bias": [["@", 1000], [EOS_ID, 2000]], "max_tokens": 200}
    logs = {
        "tools": [calling, calling | {"max_tokens": 4}],
        "schema": [SCHEMA | {"seed": 1}, SCHEMA | {"seed": 2}],
        "others": [RESPONSE, EMBEDDING, IMAGE],
    }
    for name, records in logs.items():
        write_log(tmp_path, records, name)
    workloads = [
        *logs,
        "fixed batch_size=2 input_len=520 label=embed",
        "fixed input_len=16 output_len=200",
    ]
    drafting = "--spec-type ngram-simple --spec-ngram-simple-size-n 1 --spec-ngram-simple-size-m 2"
    ended = cli(
        *("bench", "--engine", f"llamacpp -t 1 --chat-template-file {TEMPLATE} {drafting}"),
        *("--model", "synthetic:tiny", "--requests-per-stream", "3", "--no-agreement", *ONCE),
        *(f"--workload={workload}" for workload in workloads),
        "--full",
    )
    tools, schema, others, embedded, drafted = load_results(Path("run")).cells

    assert tools.replies == {"valid": 2, "cut_off": 1} and tools.valid_reply_share == 2 / 3
    assert "was as low as 66.7% for llamacpp" in words(ended.out)
    assert tools.verdict != "invalid" and "leaves tools out" not in ended.err
    assert schema.replies == {"valid": 3} and "valid replies" in ended.out
    assert [failure.cause for failure in others.failures] == ["HTTP 500 for image_url parts"]
    assert (others.requests_ok, others.output_tokens, others.ttft_ms.count) == (2, 16, 1)
    assert embedded.input_tokens == 3 * 2 * 520 and embedded.verdict != "invalid"
    assert embedded.inputs_per_s == 6 / embedded.duration_s

    log = next(Path("run/engines").glob("*.log")).read_text()
    counts = re.findall(r"(\d+) accepted /\s*(\d+) generated", log)[-3:]
    accepted, generated = (sum(map(int, column)) for column in zip(*counts, strict=True))
    assert drafted.acceptance_rate == accepted / generated > 0
    assert drafted.tokens_per_step == 600 / (600 - accepted)
    (finding,) = (each for each in drafted.findings if each.code == "speculation_on_random")
    assert "random words and random weights" in finding.message and "drafts accepted" in ended.out
