"""What each request of a workload says to one server: a body of our making, or a logged one."""

from harness.load.target import Target
from workloads.body import Body, Json, Route, limit_key
from workloads.generate.prompts import Prompts
from workloads.request import Request
from workloads.workload import Workload

# Of a log's own fields, only these give way to ours. A user's --body overrides any.
OVERRIDDEN = ("model", "stream", "temperature")


class Payloads:
    def __init__(self, target: Target, workload: Workload, nonce: str) -> None:
        self._target = target
        self._workload = workload
        self._salt = nonce if target.cache_salt and workload.has_own_text else None
        self._prompts = Prompts(target.tokenizer, nonce, target.prompt_overhead)
        self._as_ids = (
            target.endpoint == "completions"
            and target.prompt_form == "ids"
            and not (workload.has_own_text and target.tokenizer is None)
        )

    @property
    def exact(self) -> bool:
        """Whether each prompt is known to have its request's length."""
        if self._workload.has_own_text or any(each.images for each in self._workload.requests):
            return False
        return self._as_ids or self._prompts.exact_text

    def route(self, request: Request) -> Route:
        return request.route or self._target.endpoint

    def fields(self, request: Request, index: int) -> Json:
        if request.body is None:
            fields = _laid_over(self._common(request), self._made_up(request, index))
            fields = _laid_over(fields, self._engines(request))
        elif request.body.verbatim:
            fields = request.body.fields()
        else:
            fields = self._adapted(request, request.body)
        return _laid_over(fields, self._target.body)

    def _common(self, request: Request) -> Json:
        route, temperature = self.route(request), self._workload.temperature
        fields: Json = {"model": self._target.model}
        if route != "embeddings":
            fields["stream"] = True
        if route != "embeddings" and temperature is not None:
            fields["temperature"] = temperature
        if route in ("chat", "completions") and self._target.usage:
            fields["stream_options"] = {"include_usage": True}
        if self._workload.ignore_eos and not (request.body and request.body.open_ended):
            fields["ignore_eos"] = True
        if self._salt:
            fields["cache_salt"] = self._salt
        return fields

    def _engines(self, request: Request) -> Json:
        """What this kind of server needs in order to generate as the others do."""
        return {} if request.inputs else self._target.defaults

    def _made_up(self, request: Request, index: int) -> Json:
        prompts, fields = self._prompts, Json()
        if request.inputs:
            fields["input"] = prompts.inputs(request, index)
        else:
            fields[self._target.length_field] = request.output_tokens
            if self.route(request) == "chat":
                fields["messages"] = prompts.messages(request, index)
            else:
                fields["prompt"] = (prompts.ids if self._as_ids else prompts.text)(request, index)
        return fields | {"user": request.tenant or None, "priority": request.priority}

    def _adapted(self, request: Request, body: Body) -> Json:
        fields = body.marked(self._prompts.lap_mark(request))
        for key, ours in _laid_over(self._common(request), self._engines(request)).items():
            own = fields.get(key)
            if own is None or key in OVERRIDDEN:
                fields[key] = ours
            elif key == "stream_options" and isinstance(own, dict):
                fields[key] = own | ours
            elif key == "cache_salt":  # Those who shared a cache in the log still do.
                fields[key] = f"{own}/{ours}"
        if not body.unlimited:
            usual = "max_output_tokens" if body.route == "responses" else self._target.length_field
            fields[limit_key(fields) or usual] = request.output_tokens
        return fields


def _laid_over(fields: Json, top: Json) -> Json:
    """A None on top drops the field. One underneath is the log's own null, and stays."""
    return {key: value for key, value in (fields | top).items() if top.get(key, True) is not None}
