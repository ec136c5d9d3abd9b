import pytest

from harness.engines.spec import EngineSpec
from harness.keys import redacted, without_keys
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


def test_no_file_is_written_with_a_key_of_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789abc")
    write_atomically(tmp_path / "file", b"\xff hf_0123456789abc \xc3\xa9")
    assert (tmp_path / "file").read_bytes() == b"\xff [redacted] \xc3\xa9"
