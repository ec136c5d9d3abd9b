import os

import pytest

from harness.protocols.registry import PROTOCOLS
from harness.urls import proxy_for
from tokendyno_errors import UsageError

PROXY = "http://proxy.example:3128"


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("http://llm.example", PROXY),
        ("http://192.0.2.1:8000", PROXY),
        ("https://llm.example", None),
        ("http://gpu.corp.example:8000", None),
        ("http://10.1.2.3:8000", None),
        ("http://127.0.0.2:8000", None),
        ("http://localhost:8000", None),
        ("http://[::1]:8000", None),
        ("http://0.0.0.0:8000", None),
    ],
)
def test_the_proxy_is_used_except_for_loopback_and_no_proxy(url, expected, monkeypatch):
    monkeypatch.setenv("http_proxy", "proxy.example:3128")
    monkeypatch.setenv("NO_PROXY", ".corp.example, 10.0.0.0/8")
    assert proxy_for(url) == expected


def test_a_socks_proxy_is_refused_without_its_password(monkeypatch):
    monkeypatch.setenv("all_proxy", "socks5://me:hunter2@proxy.example")
    with pytest.raises(UsageError, match=r"socks5://proxy\.example, and only HTTP"):
        proxy_for("https://llm.example")


@pytest.mark.parametrize("endpoint", ["chat", "completions", "responses", "embeddings"])
def test_openais_key_goes_unasked_only_to_trusted_origins(endpoint, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.example/v1")
    trusted = ["https://api.openai.com/v1", "https://gateway.example:443", "http://localhost:1"]
    others = ["http://api.openai.com", "https://api.openai.com.example", "http://gateway.example"]
    others += ["https://api.anthropic.com", "http://localhost.example", "http://192.0.2.1"]
    assert list(filter(PROTOCOLS[endpoint].may_send_key, trusted + others)) == trusted
