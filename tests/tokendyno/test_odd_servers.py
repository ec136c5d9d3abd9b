"""Whole runs against servers that linger, cache in silence or repeat a key."""

import gzip
import json
import sys
import time
from pathlib import Path
from urllib.parse import quote

import pytest

from harness.results.folder import load_results
from tests.tokendyno.odd_server import event, odd_server, stream

KEY = "sk-SECRETabc/DEF0123456789+xyzXYZ0123456789abcdefghij"
ONCE = ("--input-len", 16, "--repeats", 1, "--warmup", 0)


pytestmark = pytest.mark.usefixtures("undrawn")


def honestly(handler, body):
    handler.answer(200, stream(body))


def leaks(ended):
    """Where any telling part of the key is: in which files of the run, or on which stream."""
    places = {"stdout": ended.out.encode(), "stderr": ended.err.encode()}
    for path in filter(Path.is_file, Path("run").rglob("*")):
        data = path.read_bytes()
        places[str(path)] = gzip.decompress(data) if path.suffix == ".gz" else data
    return [place for place, data in places.items() if b"SECR" in data or b"xyzXYZ" in data]


def test_a_request_ends_at_done_though_the_connection_stays_open(cli):
    def linger(handler, body):
        data = stream(body)
        handler.answer(200, data[:-5])
        time.sleep(0.01)  # So that the marker straddles two reads.
        handler.wfile.write(data[-5:] + b": ping\n\n")
        handler.rfile.read()

    with odd_server(linger) as flags:
        assert cli("bench", *flags, *ONCE, "--requests", 6, "--timeout", 20).code == 0
    (cell,) = load_results("run").cells
    assert (cell.requests_ok, cell.verdict) == (6, "valid")
    assert cell.duration_s < 20


def test_a_key_that_a_server_repeats_in_any_form_is_nowhere(cli, monkeypatch):
    escaped = json.dumps({"error": f"bad {KEY}"}).replace("/", "\\/").replace("+", "\\u002B")
    answers = [
        (400, escaped.encode()),
        (401, json.dumps({"upstream": escaped}).encode()),
        (402, f"GET /?key={quote(KEY, safe='')}".encode()),
        (403, b" " * 2_010 + KEY.encode()),
        (404, b" " * 2_040 + KEY.encode()),
        (405, b"x" * 290 + KEY.encode()),
        (406, f"{KEY[:20]}... is wrong".encode()),
        (200, event(error={"message": KEY})),
        (200, f"<html>{KEY}</html>".encode()),
        (None, f"HTTP/1.1 200 OK\r\nbad header {KEY}\r\n\r\n".encode()),
    ]
    count = len(answers)

    def repeat(handler, _):
        status, data = answers.pop()
        return handler.answer(status, data) if status else handler.wfile.write(data)

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with odd_server(repeat, model=f"model of {KEY}") as flags:
        ended = cli("bench", *flags, *ONCE, "--requests", count)
    (cell,) = load_results("run").cells
    assert len(cell.failures) == count
    assert all("[redacted]" in failure.sample for failure in cell.failures)
    assert leaks(ended) == []


def test_a_key_that_an_engine_logs_is_nowhere(cli, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", KEY)
    Path("server.py").write_text(
        "import json, os\n"
        "print(json.dumps(os.environ['HF_TOKEN']).replace('/', r'\\/'), os.environ['HF_TOKEN'])\n"
    )
    engine = f"x=openai {sys.executable} server.py {{port}}"
    ended = cli("bench", "--engine", engine, *ONCE, "--no-telemetry", "--out", "run")
    assert "*" * len(KEY) in Path("run/engines/x.log").read_text()
    assert leaks(ended) == []


def test_a_key_from_the_environment_is_in_no_file_or_error_wherever_it_was_put(cli, monkeypatch):
    monkeypatch.setenv("GATEWAY_TOKEN", KEY)
    assert leaks(cli("report", f"missing-{KEY}")) == []
    with odd_server(honestly) as flags:
        ended = cli("bench", *flags, *ONCE, "--requests", 1, "--body", f'{{"user": "a{KEY}"}}')
    assert (ended.code, leaks(ended)) == (2, [])


def test_own_prompts_that_a_server_may_have_cached_are_never_passed_off_as_cold(cli):
    prompts = ["Why is the sky blue?", "Name three rivers."]
    Path("own.jsonl").write_text("".join(json.dumps({"prompt": p}) + "\n" for p in prompts))
    bodies = []
    with odd_server(honestly, log=bodies) as flags:
        cli("bench", *flags, "--workload", "own.jsonl", "--repeats", 2, "--requests", 2)
    # As they are written, once a repeat: the warm-up's begin with other words.
    assert [body["prompt"] for body in bodies if body["prompt"] in prompts] == prompts * 2
    doubts = [
        (cell.verdict, finding.severity)
        for cell in load_results("run").cells
        for finding in cell.findings
        if finding.code == "cache_not_cleared"
    ]
    assert doubts == [("valid", "note"), ("suspect", "suspect")]
