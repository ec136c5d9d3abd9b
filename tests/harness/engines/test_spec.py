import pytest

from harness.engines.limits import Limits
from harness.engines.spec import EngineSpec, check_specs, parse_spec
from harness.engines.spec_fields import expand
from tokendyno_errors import SpecError


@pytest.mark.parametrize(
    ("text", "label", "kind", "flags", "url"),
    [
        ("vllm", "vllm", "vllm", (), None),
        (" Llama.cpp  -np 4 ", "llamacpp", "llamacpp", ("-np", "4"), None),
        ("tuned=vllm --api-server-count=4", "tuned", "vllm", ("--api-server-count=4",), None),
        ("vllm --seed=1", "vllm", "vllm", ("--seed=1",), None),
        ("""vllm -cc '{"a": "b=c"}'""", "vllm", "vllm", ("-cc", '{"a": "b=c"}'), None),
        ("no graphs=ref --no-graphs", "no graphs", "ref", ("--no-graphs",), None),
        ("prod=https://127.0.0.1/a=b/v1", "prod", "openai", (), "https://127.0.0.1/a=b/v1"),
        ("http://127.0.0.1:81/a=b", "127.0.0.1:81", "openai", (), "http://127.0.0.1:81/a=b"),
        ("localhost:8000", "localhost:8000", "openai", (), "http://localhost:8000"),
    ],
)
def test_a_spec_is_a_label_and_a_kind_with_flags_or_a_url(text, label, kind, flags, url):
    spec = parse_spec(text)
    assert (spec.label, spec.kind, spec.flags, spec.url) == (label, kind, flags, url)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("vlm", "Did you mean 'vllm'"),
        ("ref,vllm", "once for each engine"),
        ("a=", "An engine is a URL or one of .*vllm"),
        ("ref 'unclosed", "No closing quotation"),
        ("ftp://127.0.0.1", "not a server's URL"),
        ("http://127.0.0.1:99999", "not a server's URL"),
        ("http://127.0.0.1:8000 --fast", "takes no flags"),
        ("openai my-server", "{port}"),
    ],
)
def test_a_bad_spec_names_its_fault(text, message):
    with pytest.raises(SpecError, match=message):
        parse_spec(text)


@pytest.mark.parametrize(
    "fields",
    [
        {"url": "http://me:sk-secret@127.0.0.1"},
        {"url": "http://127.0.0.1/?key=sk-secret"},
        {"url": "http://127.0.0.1", "headers": {"Authorization": "Bearer sk-secret"}},
        {"url": "http://127.0.0.1", "headers": {"X-Api-Key": "sk-secret"}},
        {"url": "http://127.0.0.1", "api_key_env": "sk-secret"},
        {"kind": "vllm", "flags": ("--api-key=sk-secret",)},
        {"kind": "vllm", "env": {"HF_TOKEN": "sk-secret"}},
    ],
)
def test_a_secret_that_would_be_stored_is_refused_and_not_repeated(fields):
    with pytest.raises(SpecError) as error:
        EngineSpec(**fields)
    assert "sk-secret" not in str(error.value)


def test_secrets_come_from_variables(monkeypatch):
    spec = EngineSpec(url="http://127.0.0.1", headers={"X-Api-Key": "key ${GATEWAY}"})
    with pytest.raises(SpecError, match="GATEWAY"):
        expand(spec.headers)
    monkeypatch.setenv("GATEWAY", "1234")
    assert expand(spec.headers) == {"X-Api-Key": "key 1234"}


@pytest.mark.parametrize(
    ("texts", "limits", "message"),
    [
        (["ref"], Limits(), "needs a model"),
        (["ref"], Limits(model="synthetic:tiny", dtype="int3"), "no dtype 'int3'"),
        (["vllm"], Limits(model="synthetic:tiny"), "Cannot find vllm.*pip install vllm"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_starts(texts, limits, message, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SpecError, match=message):
        check_specs([parse_spec(text) for text in texts], limits)


def test_a_model_is_refused_only_if_no_engine_runs_it():
    limits = Limits(model="synthetic:tiny-moe")
    check_specs([parse_spec("llamacpp"), parse_spec("ref")], limits, installed=False)
    with pytest.raises(SpecError, match="convert_hf_to_gguf"):
        check_specs([parse_spec("llamacpp")], limits, installed=False)
