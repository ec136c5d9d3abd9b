import json
from pathlib import Path

from reports.render.vllm_result import read


def result(speed, model="small", prompt_tokens=100, completed=10, **more):
    return {
        "backend": "vllm",
        "model_id": model,
        "completed": completed,
        "total_input_tokens": completed * prompt_tokens,
        "total_output_tokens": completed * 50,
        "output_throughput": speed,
        "max_concurrency": 8,
    } | more


def cells(*entries):
    found = read(Path("results.json"), "\n".join(map(json.dumps, entries))).cells
    return [(cell.engine, cell.workload, cell.repeat) for cell in found]


def test_runs_of_other_models_are_not_repeats():
    assert cells(result(5000), result(300, "large"), result(5100)) == [
        ("vllm small", "vllm bench serve", 0),
        ("vllm large", "vllm bench serve", 0),
        ("vllm small", "vllm bench serve", 1),
    ]


def test_runs_on_other_requests_are_not_repeats():
    runs = (result(1, prompt_tokens=tokens) for tokens in (100, 8000, 103))
    assert cells(*runs) == [
        ("vllm", "100 in / 50 out", 0),
        ("vllm", "8,000 in / 50 out", 0),
        ("vllm", "100 in / 50 out", 1),
    ]
    assert cells(result(1, burstiness=1), result(1, burstiness=0.1))[1][2] == 0
    assert cells(result(0, completed=0), result(1))[1] == ("vllm", "vllm bench serve", 1)
