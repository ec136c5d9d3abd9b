"""Recognises a running Text Generation Inference server."""

from harness.engines.adapters.openai import Openai
from harness.engines.client import Client, Identity, Json, as_count, as_text
from harness.engines.prometheus_names import Dialect


class Tgi(Openai):
    dialect = Dialect(running="tgi_batch_current_size", waiting="tgi_queue_size")

    @classmethod
    async def recognise(cls, client: Client, card: Json) -> Identity | None:
        info = (await client.get("/info")).json
        if info.get("router") != "text-generation-router":
            return None
        return Identity(
            version=as_text(info.get("version")),
            context=as_count(info.get("max_total_tokens")),
            slots=as_count(info.get("max_concurrent_requests")),
            source=as_text(info.get("model_id")),
        )
