"""Answers questions about a server's URL: whose it is, and which proxy leads to it."""

import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

from tokendyno_errors import UsageError


def same_origin(url: str, other: str) -> bool:
    def origin(text: str) -> tuple[object, ...]:
        parts = urlsplit(text.strip())
        return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)

    try:
        return origin(url) == origin(other)
    except ValueError:
        return False


def is_loopback(url: str) -> bool:
    """Say whether the URL itself names this machine. A name that resolves to it does not count."""
    try:
        host = urlsplit(url).hostname or ""
        if host == "localhost":
            return True
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified


def named_proxy(url: str) -> str | None:
    """Return the proxy that the environment names for this URL, unless no_proxy exempts it."""
    parts, proxies = urlsplit(url), getproxies_environment()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or proxy_bypass_environment(parts.netloc, proxies):
        return None
    for entry in proxies.get("no", "").split(","):
        with suppress(ValueError):  # curl and requests also take a network, such as 10.0.0.0/8.
            network = ipaddress.ip_network(entry.strip(), strict=False)
            if ipaddress.ip_address(parts.hostname or "") in network:
                return None
    return proxy if "://" in proxy else f"http://{proxy}"


def proxy_for(url: str) -> str | None:
    """Return the proxy to send requests through. Loopback never goes through one."""
    proxy = None if is_loopback(url) else named_proxy(url)
    if proxy and not proxy.lower().startswith(("http://", "https://")):
        raise UsageError(
            f"The environment names the proxy {without_login(proxy)}, and only HTTP proxies are "
            f"supported. Name one in {urlsplit(url).scheme}_proxy, or add "
            f"{urlsplit(url).hostname} to no_proxy."
        )
    return proxy


def without_login(proxy: str) -> str:
    scheme, _, rest = proxy.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2].rstrip('/')}"
