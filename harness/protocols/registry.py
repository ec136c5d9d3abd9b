"""Finds the protocols in this folder, and chooses the one that carries each request."""

import importlib
import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from harness.protocols import chat, completions, embeddings
from harness.protocols.base import ApiProtocol
from workloads.request import Request


def _find() -> dict[str, ApiProtocol]:
    names = (module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]))
    modules = (importlib.import_module(f"{__package__}.{name}") for name in names)
    found = (getattr(module, "PROTOCOL", None) for module in modules)
    return {protocol.name: protocol for protocol in found if protocol}


PROTOCOLS = _find()
DEFAULT_ENDPOINT = completions.PROTOCOL.name

if TYPE_CHECKING:
    Endpoint = str
else:
    Endpoint = Literal[tuple(PROTOCOLS)]  # msgspec checks a plan's `endpoint` against this.


def protocol_of(request: Request, endpoint: str) -> ApiProtocol:
    """Choose the plan's endpoint, unless the request can only go elsewhere."""
    wanted = PROTOCOLS[endpoint]
    if body := request.body:
        own = PROTOCOLS[body.route]
        movable = wanted.rewrites_logs and not body.verbatim and own is not wanted
        return wanted if movable and own.as_chat(body.fields()) else own
    if request.inputs:
        return embeddings.PROTOCOL
    return chat.PROTOCOL if request.images and not wanted.templated else wanted


def protocols_of(requests: tuple[Request, ...], endpoint: str) -> list[ApiProtocol]:
    """List the protocols that these requests take. Preflight uses the first as its endpoint.

    One that rewrites logs comes late: as the endpoint, it would take over the others' requests.
    """
    used = dict.fromkeys(protocol_of(request, endpoint) for request in requests)

    def rank(each: ApiProtocol) -> tuple[bool, ...]:
        asked_for = each.rewrites_logs and each.name == endpoint
        return not asked_for, not each.generates, each.rewrites_logs, not each.templated

    return sorted(used, key=rank) or [PROTOCOLS[endpoint]]
