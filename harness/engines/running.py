"""Holds what is known about a running server, whatever its kind."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from harness.engines.client import NO_SUCH_ROUTE, Client, Identity, Response
from harness.engines.limits import Limits
from harness.engines.process import ServerProcess
from harness.engines.spec_fields import SpecFields, expand
from harness.models.loaded import LoadedModel
from harness.models.resolve import Model
from harness.models.synthetic import PREFIX
from harness.protocols import completions
from harness.results.engines import EngineRecord
from tokendyno_errors import UsageError
from tokendyno_waits import waiting


class NotUp(UsageError):
    """A server did not become ready. The message says why."""


class RunningServer:
    """A server that we started or attached to, as an adapter's methods receive it."""

    def __init__(self, spec: SpecFields, limits: Limits) -> None:
        self.spec = spec
        self.limits = limits
        self.record = EngineRecord(label=spec.label, kind=spec.kind, url=spec.url)
        self.model: Model | None = None
        self.loaded: LoadedModel | None = None  # If we started it, and understand its model.
        self.weights: str | None = None  # Equal for engines that should give the same answers.
        self.identity = Identity()
        self.models: tuple[str, ...] = ()  # The names that it serves under.
        self.asked_name = str(spec.body.get("model") or spec.model or limits.model or "")
        url, mark, query = spec.expanded_url.partition("#")[0].partition("?")
        self.client = Client(
            url=url,
            query=mark + query,
            headers=expand(spec.headers),
            api_key_env=spec.api_key_env,
            endpoint=limits.endpoints[0],
        )
        self.process: ServerProcess | None = None
        self.random_weights = False  # As far as its flags tell.

    @property
    def url(self) -> str:
        return self.client.url

    @property
    def pid(self) -> int | None:
        return self.process.pid if self.process else None

    @property
    def is_untrained(self) -> bool:
        """Whether its weights are known to be random, by its flags or its model's name."""
        return self.random_weights or (self.record.model or "").startswith(PREFIX)

    @property
    def served_name(self) -> str:
        """The model name to send: the server's only model, or else the one that the user named."""
        if len(self.models) == 1 or not self.asked_name:
            return (*self.models, "default")[0]
        return listed_as(self.asked_name, self.models) or self.asked_name

    @property
    def patience_s(self) -> float:
        """The timeout of a small request. A new server may still be compiling kernels."""
        return 240.0 if self.process else 30.0

    @property
    def takes_token_ids(self) -> bool:
        return False

    def alive(self) -> bool:
        return self.process is None or self.process.ending() is None

    async def responsive(self) -> bool:
        """Return False if the server has died or hangs, even if its first process still runs."""
        status = (await self.client.get("/health")).status
        return self.alive() and status is not None and status < 500

    def log_tail(self) -> str:
        return self.process.log_tail() if self.process else ""

    def note(self, *notes: str) -> None:
        self.record = replace(self.record, notes=tuple(dict.fromkeys(self.record.notes + notes)))

    def show(self, settings: Mapping[str, object]) -> None:
        known = {name: str(value) for name, value in settings.items() if value is not None}
        self.record = replace(self.record, settings=self.record.settings | known)

    async def complete_one(self, **fields: Any) -> bool:
        return (await self.ask_for_token(self.patience_s, **fields)).ok

    async def ask_for_token(self, timeout_s: float, **fields: Any) -> Response:
        """Ask for the shortest completion, or on the plan's endpoint if there is no such route."""
        for protocol in dict.fromkeys((completions.PROTOCOL, self.client.protocol)):
            body = {"model": self.served_name, "temperature": 0, **protocol.prompt_fields("Hi")}
            body[protocol.limit_fields[0]] = protocol.least_limit
            response = await self.client.ask(protocol, body | fields, timeout_s)
            if response.status not in NO_SUCH_ROUTE:
                break
        return response

    async def stop(self) -> None:
        if self.process:
            with waiting(f"stopping {self.spec.label}"):
                await self.process.stop()


def listed_as(name: str, listed: Sequence[str]) -> str | None:
    """Find a name in the server's list, ignoring a default tag, a prefix and letter case."""

    def bare(name: str) -> str:
        return name.lower().removesuffix(":latest").removeprefix("models/")

    return name if name in listed else next((it for it in listed if bare(it) == bare(name)), None)
