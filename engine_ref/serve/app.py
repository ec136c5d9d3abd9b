"""Defines the server's routes, and the checks that come before them."""

import hmac
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec.json import encode

from engine_ref.core.params import SamplingParams
from engine_ref.errors import RequestError
from engine_ref.serve import protocol
from engine_ref.serve.channel import Ready, Topic
from engine_ref.serve.client import CoreClient
from engine_ref.serve.generation import Generation
from engine_ref.serve.inputs import InputProcessor, PromptTooLong
from engine_ref.serve.metrics import PROMETHEUS_TEXT, exposition
from engine_ref.serve.options import ServerOptions
from engine_ref.serve.protocol import MAX_BODY_BYTES, ChatCall, HttpError, TextCall
from engine_ref.serve.responses import StreamedResponse, WholeResponse

MAX_TOKENIZED = 131_072  # /tokenize takes this many tokens, or the context if that is more.


class Api:
    def __init__(self, core: CoreClient, inputs: InputProcessor, options: ServerOptions) -> None:
        self.core = core
        self.inputs = inputs
        self.options = options
        self.draining = False
        self.open_sequences = 0
        self.rejected = 0
        self.created = int(time.time())

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self.guard], client_max_size=MAX_BODY_BYTES)
        app.router.add_post("/v1/completions", self.completions)
        app.router.add_post("/v1/chat/completions", self.chat_completions)
        app.router.add_post("/tokenize", self.tokenize)
        app.router.add_get("/v1/models", self.models)
        app.router.add_get("/v1/models/{name:.+}", self.model)
        app.router.add_get("/health", self.health)
        app.router.add_get("/version", self.version)
        app.router.add_get("/metrics", self.metrics)
        app.router.add_post("/reset_prefix_cache", partial(self.command, "reset_prefix_cache"))
        app.router.add_post("/start_profile", partial(self.command, "start_profile"))
        app.router.add_post("/stop_profile", partial(self.command, "stop_profile"))
        return app

    @web.middleware
    async def guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Check the key, and give every refusal OpenAI's shape."""
        try:
            if self.options.api_key and request.path != "/health":
                _check_key(request, self.options.api_key)
            if (request.content_length or 0) > MAX_BODY_BYTES:
                raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
            return await handler(request)
        except ConnectionError:
            return web.Response(status=499)  # The client has left, and nobody reads this.
        except HttpError as error:
            return _refusal(error)
        except (RequestError, web.RequestPayloadError) as error:
            return _refusal(HttpError(400, str(error)))
        except web.HTTPRequestEntityTooLarge:
            return _refusal(HttpError(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB."))
        except web.HTTPClientError as error:
            return _refusal(
                HttpError(error.status, f"No route takes {request.method} {request.raw_path}.")
            )

    async def completions(self, http: web.Request) -> web.StreamResponse:
        return await self._generate(http, *protocol.parse_text(await http.read()))

    async def chat_completions(self, http: web.Request) -> web.StreamResponse:
        return await self._generate(http, *protocol.parse_chat(await http.read()))

    async def _generate(
        self, http: web.Request, call: TextCall | ChatCall, params: SamplingParams
    ) -> web.StreamResponse:
        name, tokenizer, arrived_s = self.options.name, self.inputs.tokenizer, time.monotonic()
        self._check_model(call.model or name)
        limits = self._ready().limits
        sequences = call.prompt_count * (params.beam_width or params.n)
        with self._place_in_queue(sequences, limits.max_num_seqs):
            grammar, marks = await self.inputs.reply_form(call, params)
            requests = await self.inputs.requests(call, params, limits, grammar)
            generations = [
                Generation(each, tokenizer, self.core.abort, marks, arrived_s) for each in requests
            ]
            kind = StreamedResponse if call.stream else WholeResponse
            return await kind(call, generations, name, tokenizer).send(http, self.core)

    @contextmanager
    def _place_in_queue(self, sequences: int, can_run: int) -> Iterator[None]:
        capacity = can_run + self.options.max_queue
        if sequences > capacity:
            raise RequestError(f"The call needs {sequences:,} sequences, and {capacity:,} fit.")
        if self.open_sequences + sequences > capacity:
            self.rejected += 1
            raise HttpError(429, f"The queue is full at {capacity:,} sequences. Try again shortly.")
        self.open_sequences += sequences
        try:
            yield
        finally:
            self.open_sequences -= sequences

    async def tokenize(self, http: web.Request) -> web.Response:
        fields = protocol.read_fields(await http.read())
        context = self._ready().limits.max_model_len
        kind: type[TextCall | ChatCall] = ChatCall if "messages" in fields else TextCall
        call = protocol.convert(fields, kind)
        if call.prompt_count > 1:
            raise RequestError("/tokenize takes one prompt.")
        longest = max(context, MAX_TOKENIZED)
        try:
            [tokens] = await self.inputs.prompts(call, longest)
        except PromptTooLong:
            raise RequestError(f"/tokenize takes at most {longest:,} tokens at once.") from None
        return _json({"count": len(tokens), "max_model_len": context, "tokens": tokens})

    async def models(self, _: web.Request) -> web.Response:
        return _json({"object": "list", "data": [self._model_card()]})

    async def model(self, http: web.Request) -> web.Response:
        self._check_model(http.match_info["name"])
        return _json(self._model_card())

    def _check_model(self, asked: str) -> None:
        if asked != self.options.name:
            message = f"The model {asked!r:.200} is not served here; {self.options.name!r} is."
            raise HttpError(404, message, "model_not_found")

    def _model_card(self) -> dict[str, object]:
        return {
            "id": self.options.name,
            "object": "model",
            "created": self.created,
            "owned_by": "tokendyno",
            "max_model_len": self._ready().limits.max_model_len,
        }

    async def health(self, _: web.Request) -> web.Response:
        self._ready()
        return _json({"status": "ok"})

    async def version(self, _: web.Request) -> web.Response:
        identity = {"engine": "tokendyno-ref", "version": self.options.version}
        return _json(identity | self._ready().info)

    async def metrics(self, _: web.Request) -> web.Response:
        speculates = self._loaded().info.get("speculative", "off") != "off"
        answer = await self.core.ask("stats")
        assert answer.stats
        text = exposition(
            answer.stats,
            self.core.metrics,
            speculates,
            profiling=answer.profiling,
            open_sequences=self.open_sequences,
            rejected=self.rejected,
        )
        return web.Response(body=text.encode(), headers={"Content-Type": PROMETHEUS_TEXT})

    async def command(self, topic: Topic, _: web.Request) -> web.Response:
        if topic != "reset_prefix_cache" and not self.options.profile_dir:
            raise HttpError(404, "Profiling is off. Start the server with --profile-dir.")
        self._loaded()
        if error := (await self.core.ask(topic)).error:
            raise HttpError(409, error)
        return _json({"success": True})

    def _ready(self) -> Ready:
        if self.draining:
            raise HttpError(503, "The server is shutting down.")
        return self._loaded()

    def _loaded(self) -> Ready:
        ready = self.core.ready.result() if self.core.ready.done() else None
        if self.core.failure or not ready:
            raise HttpError(503, self.core.failure or "The model is still loading.")
        return ready


def _check_key(http: web.Request, key: str) -> None:
    scheme, _, given = http.headers.get("Authorization", "").partition(" ")
    offered, expected = (text.strip().encode(errors="surrogateescape") for text in (given, key))
    if scheme.lower() != "bearer" or not hmac.compare_digest(offered, expected):
        raise HttpError(401, "Send the server's API key as 'Authorization: Bearer KEY'.")


def _json(value: object) -> web.Response:
    return web.Response(body=encode(value), content_type="application/json")


def _refusal(error: HttpError) -> web.Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return web.Response(
        status=error.status, body=error.body(), content_type="application/json", headers=headers
    )
