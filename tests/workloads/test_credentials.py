import json
from random import Random

import msgspec
import pytest

from tests.tokendyno.planted import Planter
from workloads.build import build
from workloads.counting import TokenCounter
from workloads.readers.trace import Trace
from workloads.spec import WorkloadSpec

KEY = "9f8e7d6c5b4a39281706f5e4"
CHAT = {"model": "m", "max_tokens": 8, "messages": [{"role": "user", "content": "Hi"}]}


def spec_of(folder, records):
    (folder / "log.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    return WorkloadSpec(name=str(folder / "log.jsonl"))


@pytest.mark.parametrize("seed", range(5))
def test_no_planted_key_reaches_a_workload(tmp_path, seed):
    planter = Planter(Random(seed))
    workload = build(spec_of(tmp_path, [planter.body() for _ in range(100)]))
    assert planter.found_in(msgspec.json.encode(workload)) == []
    assert len({request.tenant for request in workload.requests}) == 100
    assert workload.notes[-1].endswith("neither sent nor stored: 100.")


def test_only_the_key_goes_and_it_goes_from_every_field(tmp_path):
    tool = {"type": "mcp", "server_label": "docs"}
    body = CHAT | {"user": KEY, "tools": [tool | {"authorization": KEY}]}
    (request,) = build(spec_of(tmp_path, [{"tenant": KEY, "body": body}])).requests
    assert request.tenant.startswith("[redacted ")
    assert request.body.fields() == CHAT | {"user": request.tenant, "tools": [tool]}


def test_what_only_resembles_a_key_is_unchanged_so_the_hash_is_kept(tmp_path, monkeypatch):
    commit = "b064b31c0ffee0123456789abcdef0123456789a"
    monkeypatch.setenv("CACHE_KEY", commit)
    prose = (
        f"Commit {commit} sets api_key = os.environ['OPENAI_API_KEY'], calls hf_hub_download_file "
        "and hf_model_gpt2xl_loadWeights for sk-learn-compatible-models, and sends "
        "Bearer YOUR_ACCESS_TOKEN_HERE or "
        "auth: AsyncX509WorkloadIdentityAuth or "
        "sk-xxxxxxxxxxxxxxxxxxxxxxxx to postgres://user:password@host."
    )
    schema = {"type": "object", "properties": {"password": {"type": "string", "title": "Password"}}}
    blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": KEY * 2},
        {"type": "tool_use", "id": f"toolu_{KEY}", "name": "f", "input": {"token": "Ethereum"}},
        {"type": "image", "source": {"type": "base64", "data": f"{KEY}/AIza{KEY * 30}"}},
    ]
    extras = [
        {"messages": [{"role": "user", "content": prose}]},
        {"messages": [{"role": "assistant", "content": blocks}, *CHAT["messages"]]},
        {"tools": [{"name": "log_in", "input_schema": schema}]},
        {"prompt_cache_key": KEY, "stop_token": "<|end_of_text|>", "api_key": None, "user": KEY},
        {"metadata": {"user_api_key_alias": "search-team", "headers": {"x-request-id": KEY}}},
    ]
    spec = spec_of(tmp_path, [{"body": CHAT | extra} for extra in extras])
    assert list(build(spec).requests) == Trace(spec, TokenCounter(None)).select(9)
