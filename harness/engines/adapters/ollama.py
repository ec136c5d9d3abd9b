"""Starts Ollama on our GGUF export with a separate model store, and recognises a running one."""

import asyncio
import hashlib
import re
import zlib
from pathlib import Path
from typing import Any, ClassVar

from msgspec.structs import replace

from harness.answers.fidelity import Prediction
from harness.engines.adapter import Launch, settings
from harness.engines.client import Client, Identity, Json, as_count, as_object, as_objects, as_text
from harness.engines.gguf_adapter import GPU_BATCH_TOKENS, GgufAdapter
from harness.engines.logprobs import Choice, PrefixPredictor, Prompt, Tokens, parse
from harness.engines.process import HOST
from harness.engines.running import NotUp, RunningServer
from harness.engines.search_space import Dimension, either
from harness.engines.spec_fields import expand
from harness.load.target import Target
from harness.models.gguf.merge import in_one_file
from harness.models.gguf.no_eos import disguised, endless_copy
from harness.paths import cache_dir
from harness.verdict.diagnosis import Advice
from workloads.workload import Workload

# Its /v1/completions applies the model's template. So we give it the same file under two tags.
RAW_TAG, CHAT_TAG = "raw", "chat"
NO_TEMPLATE = "{{ .Prompt }}"
ENDLESS = "-endless-"  # In the name of a model that has no end token.
NO_SAMPLING_FILTERS = {"top_k": 0, "top_p": 1, "min_p": 0, "repeat_penalty": 1, "stop": []}
OUR_FLAGS = ("--threads", "--quantization", "--kv-cache-dtype")  # It has none of its own.
# Up to 0.24 it logs its request to load a model, and from 0.30 llama-server's command line.
SLOTS_IN_LOG = re.compile(r"(?:\bParallel:| -np | --parallel )(\d+)")
ONE_AT_A_TIME = "does not currently support parallel requests"
LOAD_TIMEOUT_S = 600.0
MAX_QUEUE = 1 << 16  # Past this it answers 503, where the other engines queue.


class RawPredictor(PrefixPredictor):
    """Uses /api/generate, the only route with logprobs. It takes each prefix as text."""

    async def send(self, body: Json) -> Choice | None:
        native = {
            "model": body["model"],
            "prompt": body["prompt"],
            "raw": True,
            "stream": False,
            "logprobs": "logprobs" in body,
            "top_logprobs": body.get("logprobs", 0),
            "options": {"num_predict": body["max_tokens"], "temperature": 0, "repeat_penalty": 1},
        }
        response = await self.post("/api/generate", native)
        logprobs = {"content": response.get("logprobs") or []}
        return parse({"text": response.get("response"), "logprobs": logprobs}, Choice)

    async def after(self, prefix: Tokens, slot: int) -> Prediction | None:
        """Predict the next token, or return None if no text encodes to exactly this prefix."""
        if self.tokenizer is None:
            return None
        text = self.tokenizer.decode(list(prefix), skip_special_tokens=True)
        if await self.encode(text) != list(prefix):
            return None
        return next(iter(await self.generate(Prompt(text, tuple(prefix)), 1, slot)), None)


class Ollama(GgufAdapter):
    program = ("ollama",)
    how_to_install = "Put ollama on PATH: from ollama.com/download, or conda-forge's ollama."
    context_flag = "OLLAMA_CONTEXT_LENGTH"
    kv_flags: ClassVar = {kv: ("--kv-cache-dtype", kv) for kv in ("q8_0", "q4_0")}
    takes_ignore_eos = False
    predictor = RawPredictor
    advice = Advice(
        batch_limit="Raise OLLAMA_NUM_PARALLEL, which is 1 unless it is set.",
        prefix_cache="It has no switch for that, and keeps one prompt per slot. If it has other "
        "users, raise OLLAMA_NUM_PARALLEL.",
        long_prompts="Lower the model's num_batch parameter, which is 512 unless it is set.",
    )
    prefill_chunk = 512

    @classmethod
    async def recognise(cls, client: Client, card: Json) -> Identity | None:
        version = (await client.get("/api/version")).json.get("version")
        if not version or "models" not in (await client.get("/api/ps")).json:
            return None
        loaded = await _load(client, card["id"]) if "id" in card else {}
        precision = as_text(as_object(loaded.get("details")).get("quantization_level"))
        return Identity(
            version=as_text(version),
            context=as_count(loaded.get("context_length")),  # Past this it cuts prompts in silence.
            dtype=None if precision == "unknown" else precision,
            source=as_text(loaded.get("digest")),
            device="cpu" if loaded.get("size_vram") == 0 else None,
        )

    @classmethod
    def adapt(cls, engine: RunningServer, workload: Workload, target: Target) -> Target:
        name, _, tag = target.model.rpartition(":")
        ours = tag == RAW_TAG and f"{name}:{CHAT_TAG}" in engine.models
        if ours and target.protocol.templated:
            target = replace(target, model=f"{name}:{CHAT_TAG}")
        if not ours and target.protocol.generates and not target.protocol.templated:
            engine.note("It wraps even a plain prompt in the model's chat template.")
        if workload.ignore_eos and not (ours and ENDLESS in name):
            engine.note(
                "It ignores ignore_eos, so its answers may end early. A cell in which they do is "
                "marked; ignore_eos=false in the workload lets every engine stop alike."
            )
        return replace(target, defaults={"ignore_eos": None}, renames_limit=True)

    @classmethod
    async def reset_cache(cls, engine: RunningServer) -> bool:
        """Empty the prefix cache by reloading the model, which is the only way."""
        unload = {"model": engine.served_name, "keep_alive": 0}
        unloaded = await engine.client.post("/api/generate", unload, LOAD_TIMEOUT_S)
        for _ in range(100):
            if not (await engine.client.get("/api/ps")).json.get("models"):
                return unloaded.ok and await engine.complete_one()
            await asyncio.sleep(0.1)
        return False

    def refusal(self) -> str | None:
        flags = self.flags()
        for ours in OUR_FLAGS:
            flags.take(ours)
        if flags.words:
            return (
                f"ollama takes only {', '.join(OUR_FLAGS)}. Set its OLLAMA_ variables in the "
                "engine's env in a plan."
            )
        return super().refusal()

    def weights(self) -> Path:
        file = in_one_file(super().weights())
        return endless_copy(file) if self.limits.ignore_eos else file

    @property
    def own_slots(self) -> int | None:
        slots = expand(self.spec.env).get("OLLAMA_NUM_PARALLEL", "")
        return int(slots) if slots.isdecimal() else None

    @property
    def kv_types(self) -> tuple[str, str]:
        own = expand(self.spec.env).get("OLLAMA_KV_CACHE_TYPE")
        kv_type = own or self.flags().value("--kv-cache-dtype") or "f16"
        return kv_type, kv_type

    def space(self) -> list[Dimension]:
        attention = either("OLLAMA_FLASH_ATTENTION=0", "OLLAMA_FLASH_ATTENTION=1")
        return [self.batch_limit("OLLAMA_NUM_PARALLEL"), attention]

    def launch(self, weights: Path, port: int) -> Launch:
        slots, own = self.slots_that_fit, expand(self.spec.env)
        variables: dict[str, object] = {
            "HOME": self._store,  # It writes a key pair there.
            "OLLAMA_MODELS": self._store / "models",
            "OLLAMA_HOST": f"{HOST}:{port}",
            "OLLAMA_NO_CLOUD": 1,
        }
        defaults: dict[str, object] = {
            "OLLAMA_NUM_PARALLEL": slots,
            "OLLAMA_CONTEXT_LENGTH": self.slot_tokens,
            "OLLAMA_KV_CACHE_TYPE": self.kv_types[0],
            "OLLAMA_KEEP_ALIVE": -1,
            "OLLAMA_MAX_QUEUE": MAX_QUEUE,
        }
        if self.limits.production:
            defaults["OLLAMA_NOPRUNE"] = 1  # Replicas share the store.
        if self.on_gpu or self.kv_types[0] != "f16":  # A quantised cache needs it.
            defaults["OLLAMA_FLASH_ATTENTION"] = 1
        variables |= {name: value for name, value in defaults.items() if name not in own}
        used_bytes = slots * self.slot_tokens * (self.kv_bytes_per_token or 0)
        return Launch(
            # It has no flags, so its settings go on the command line, which the results keep.
            command=("env", *(f"{k}={v}" for k, v in variables.items()), *self.serve_command()),
            port=port,
            served_name=f"{_name(weights)}:{RAW_TAG}",
            settings=settings(
                dtype=self.stored_type,
                context=self.slot_tokens,
                slots=slots,
                kv_bytes=max(self.limits.kv_bytes or 0, used_bytes),
                prefix_cache=True,
            ),
            notes=(*self.notes(), *self._names_to_ask_for(weights)),
        )

    async def load(self, client: Client, weights: Path) -> None:
        digest = await asyncio.to_thread(self._link_into_store, weights)
        parameters: dict[str, Any] = dict(NO_SAMPLING_FILTERS)
        if self.on_gpu:
            parameters |= {"num_gpu": 999, "num_batch": GPU_BATCH_TOKENS}
        if threads := self.flags().number("--threads") or self.thread_limit:
            parameters["num_thread"] = threads

        async def create(tag: str, **fields: str) -> None:
            body = {"model": f"{_name(weights)}:{tag}", "files": {"model.gguf": f"sha256:{digest}"}}
            asked = body | fields | {"parameters": parameters, "stream": False}
            await _post_or_fail(client, "/api/create", asked)

        await create(CHAT_TAG)  # It picks a template of its own, by the file's.
        if self.limits.ignore_eos:
            shown = await _post_or_fail(
                client, "/api/show", {"model": f"{_name(weights)}:{CHAT_TAG}"}
            )
            # From 0.30 this may be the file's own Jinja, which create refuses. That has the
            # copy's end tokens already.
            template = str(shown.get("template", NO_TEMPLATE))
            if "{%" not in template and disguised(template) != template:
                await create(CHAT_TAG, template=disguised(template))
        await create(RAW_TAG, template=NO_TEMPLATE)
        await _post_or_fail(client, "/api/generate", {"model": f"{_name(weights)}:{RAW_TAG}"})

    def handicaps(self, log: str) -> tuple[str, ...]:
        notes = []
        if self.on_gpu and not re.search(r'msg="inference compute".* library=(?!cpu)', log):
            notes.append("This Ollama build does not use the GPU. Install a CUDA build.")
        slots = ["1"] if ONE_AT_A_TIME in log else SLOTS_IN_LOG.findall(log)
        if slots and int(slots[-1]) < self.slots_that_fit:
            notes.append(f"Ollama serves this model {slots[-1]} at a time, whatever it is told.")
        return tuple(notes)

    def notes(self) -> tuple[str, ...]:
        notes = list(super().notes())
        if self.limits.ignore_eos:
            notes.append("It ignores ignore_eos, so it ran a copy of the file without end tokens.")
        if not self.limits.prefix_cache:
            notes.append("Its prefix cache cannot be switched off.")
        return tuple(notes)

    def _names_to_ask_for(self, weights: Path) -> tuple[str, ...]:
        name = _name(weights)
        note = f"Ask it for the model {name}:{CHAT_TAG} in a chat, or else for {name}:{RAW_TAG}."
        return (note,) if self.limits.production else ()

    @property
    def _store(self) -> Path:
        """This engine's own folder of links and manifests, so that parallel starts do not clash."""
        # A command to deploy must find its model again, whatever the engine is then called.
        owner = self.spec.flags if self.limits.production else self.spec.label
        key = f"{owner} {self.weights_path()} {self.limits.ignore_eos}"
        return cache_dir() / "ollama" / f"{zlib.crc32(key.encode()):08x}"

    def _link_into_store(self, weights: Path) -> str:
        """Link the file into the store, to avoid a copy, and return its digest."""
        with weights.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        blob = self._store / "models" / "blobs" / f"sha256-{digest}"
        blob.parent.mkdir(parents=True, exist_ok=True)
        if not blob.exists():
            blob.unlink(missing_ok=True)  # A link to a file that has gone.
            blob.symlink_to(weights)
        return digest


def _name(weights: Path) -> str:
    """Return a model name that Ollama accepts: at most 80 letters, digits and dashes."""
    return "m-" + re.sub(r"[^a-z0-9]+", "-", weights.stem.lower())[-70:]


async def _load(client: Client, name: str) -> Json:
    """Load a model with an empty request, and return its entry in /api/ps."""
    await client.post("/api/generate", {"model": name}, LOAD_TIMEOUT_S)
    loaded = as_objects((await client.get("/api/ps")).json.get("models"))
    return next((model for model in loaded if model.get("name") == name), {})


async def _post_or_fail(client: Client, route: str, body: Json) -> Json:
    response = await client.post(route, body, LOAD_TIMEOUT_S)
    if not response.ok:
        raise NotUp(f"Ollama did not take the model: {route} gave {response}.")
    return response.json
