"""OpenAI's Completions API, which continues a prompt that is given as text or as token ids."""

from harness.protocols.base import ApiProtocol
from harness.protocols.chat import Chat, ChoicesDecoder
from workloads.body import Json


class Completions(ApiProtocol):
    name = "completions"
    route = "/v1/completions"
    decoder = ChoicesDecoder
    templated = False
    takes_token_ids = True
    rewrites_logs = False
    limit_fields = Chat.limit_fields
    usage_fields = Chat.usage_fields

    def prompt_fields(self, prompt: str | list[int]) -> Json:
        return {"prompt": prompt}

    def as_chat(self, fields: Json) -> Json | None:
        if not isinstance(prompt := fields.get("prompt"), str):
            return None
        others = {key: value for key, value in fields.items() if key != "prompt"}
        return others | {"messages": [{"role": "user", "content": prompt}]}


PROTOCOL = Completions()
