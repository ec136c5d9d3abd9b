import asyncio

from harness.doctor import checkup
from reports.render.terminal import render
from reports.views.doctor import doctor_document


def test_it_says_what_is_found_and_how_to_get_the_rest(tmp_path, monkeypatch):
    vllm = tmp_path / "vllm"
    vllm.write_text("#!/bin/sh\necho INFO starting; echo 9.8.7\n")
    vllm.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    found = asyncio.run(checkup())
    assert [(check.name, check.state) for check in found.engines] == [
        ("ref", "found"),
        ("vllm", "found"),
        ("llamacpp", "missing"),
        ("ollama", "missing"),
        ("sglang", "missing"),
        ("transformers", "missing"),
    ]
    shown = " ".join(render(doctor_document(found), 200).split())
    for words in ("9.8.7", "Put llama-server on PATH", "tok/s", "bench --engine ref --engine vllm"):
        assert words in shown
    for advice in ("Put ollama on PATH", "pip install sglang", "[transformers]"):
        assert advice in shown
