import json
import os

import pytest

from harness.engines.spec import EngineSpec
from harness.keys import redacted, tag_without_keys, without_keys, without_quotes
from harness.results.folder import write_atomically
from tokendyno_errors import SpecError

URL = {"url": "http://127.0.0.1"}


def command(*words):
    return {"command": (*words, "--port", "{port}")}


@pytest.mark.parametrize(
    "fields",
    [
        command("env", "HF_TOKEN=hunter2", "serve"),
        command("docker", "run", "--env=MY_API_KEY=hunter2", "image"),
        command("sh", "-c", "AWS_SECRET_ACCESS_KEY='hunter2' serve"),
        command("serve", "--admin-api-key", "hunter2"),
        command("serve", "--upstream", "https://me:hunter2@127.0.0.1"),
        command("serve", "--header", "X: Bearer hunter2"),
        command("serve", "--login", "hunter2-from-the-shell"),
        URL | {"headers": {"Helicone-Auth": "hunter2"}},
        URL | {"headers": {"X-Gateway": "sk-hunter2abcdef"}},
        URL | {"headers": {"X-Gateway": "hunter2f00d4b1d9c3e7a"}},
        URL | {"body": {"api_key": "hunter2"}},
        {"url": "http://127.0.0.1/v1?api-version=1&code=hunter2f00d4b1d9c3e7a"},
        {"url": "http://127.0.0.1/v1?subscription-key=hunter2"},
        {"kind": "vllm", "env": {"UPSTREAM": "hunter2-from-the-shell"}},
    ],
    ids=str,
)
def test_a_secret_is_refused_wherever_an_engine_would_store_it(fields, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "hunter2-from-the-shell")
    with pytest.raises(SpecError, match="would be stored") as error:
        EngineSpec(**fields)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    "fields",
    [
        command("docker", "run", "-e", "HF_TOKEN", "-e", "MAX_TOKENS=9", "image"),
        command("sh", "-c", 'HF_TOKEN="$MINE" serve --api-key $KEY'),
        command("serve", "--override-kv", "tokenizer.ggml.add_bos_token=bool:false"),
        command("serve", "--api-key-file", "keys.txt", "--hf_overrides", '{"A":1}'),
        command("serve", "--model", "models/sk-Llama3-8B-Instruct"),
        URL | {"headers": {"OpenAI-Project": "proj_a1b2c3d4e5f6a7b8c9", "X-Team": "search"}},
        URL | {"body": {"stop_token": "</s>", "stop": ["the password is"], "api_key": None}},
    ],
    ids=str,
)
def test_what_only_resembles_a_secret_is_taken(fields):
    assert EngineSpec(**fields).label


def test_a_placeholder_key_that_is_a_word_goes_from_errors_and_leaves_names_alone():
    headers = {"Authorization": "Bearer ollama", "X-Model": "qwen3-0.6b"}
    assert without_keys("ollama serves qwen3-0.6b", headers) == "ollama serves qwen3-0.6b"
    assert without_keys("got Bearer ollama", headers) == "got [redacted]"
    assert redacted("ollama is wrong", ["ollama"]) == "[redacted] is wrong"


def test_stored_json_loses_its_keys_and_stays_readable(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", 'pass"word\\é-0123')
    monkeypatch.setenv("PIN_SECRET", "123456789012")
    monkeypatch.setenv("DB_PASSWORD", "nd-of-the-line")
    kept = {"bytes": 1234567890123, "text": "a\nd-of-the-line", "nd-of-the-line": 1}
    keyed = {"said": ['is pass"word\\é-0123', "pin 123456789012"]}
    write_atomically(tmp_path / "a.json", json.dumps(kept | keyed).encode())
    stored = json.loads((tmp_path / "a.json").read_text())
    assert stored == kept | {"said": ["is [redacted]", "pin [redacted]"]}


COMMIT = "b064b31c0ffee0123456789abcdef0123456789a"


@pytest.mark.parametrize(
    ("name", "value", "hidden"),
    [
        ("CACHE_KEY", COMMIT, False),
        ("BUILD_KEY", f"linux-{COMMIT}", False),
        ("TURBO_CACHE_KEY", "9f8e7d6c5b4a39281706", False),
        ("MODEL_KEY", "Meta-Llama-3.1-8B-Instruct", False),
        ("WANDB_API_KEY", COMMIT, True),
        ("CI_JOB_TOKEN", COMMIT, True),
        ("GATEWAY_KEY", "9f8e7d6c5b4a39281706", True),
    ],
)
def test_a_tag_is_hidden_only_if_a_variable_holds_it_as_a_secret(name, value, hidden, monkeypatch):
    monkeypatch.setenv(name, value)
    assert tag_without_keys("commit", value) == ("commit", "[redacted]" if hidden else value)


def test_a_possible_key_in_a_urls_path_is_used_and_never_stored(monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))
    url = "https://gateway.example/v1/9f8e7d6c5b4a39281706/Llama-3.1-8B?api-version=2024-10-21"
    spec = EngineSpec(url=url)
    assert "9f8e" not in spec.url and spec.url.endswith("}/Llama-3.1-8B?api-version=2024-10-21")
    assert spec.expanded_url == url and EngineSpec(url=spec.url) == spec
    os.environ.clear()
    with pytest.raises(SpecError, match="give the whole URL with --engine"):
        print(spec.expanded_url)


def test_an_error_that_quotes_a_prompt_keeps_only_its_own_words():
    prompt = "Zoë's salary is 91,000.\nPlease write her a letter about it."
    error = json.dumps({"error": "Field required", "input": [prompt[:40], "Dear Bob"]})
    hidden = without_quotes(error, [prompt, "Dear Bob"])
    assert hidden == '{"error": "Field required", "input": ["[prompt]", "[prompt]"]}'
