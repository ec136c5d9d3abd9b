"""Checks a logged prompt against its logged count, and makes up the text that the log left out."""

import hashlib
import random
import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from workloads.body import Body, Json, as_json, objects
from workloads.counting import BYTES_PER_TOKEN
from workloads.generate.vocabulary import vocabulary_of
from workloads.readers.fields import Fields
from workloads.request import Request

REDACTED = "redacted-by-litellm"
# What LiteLLM and Langfuse put in place of the text or the picture that they leave out.
_MARKER = re.compile(
    r"(?:\.\.\. ?)?\((?:litellm_)?truncated (?:skipped )?(?P<chars>\d{1,10}) chars[^)]{0,500}\)"
    rf"(?: \.\.\.)?|{REDACTED}|\.\.\.truncated by litellm[^\"]{{0,300}}"
    r"|<truncated due to size exceeding limit>|\[base64_data truncated[^]]{0,80}\]"
    r"|@@@langfuseMedia:[^@]{0,200}@@@"
)
_MARKER_WORDS = ("truncated", REDACTED, "@@@langfuse")  # A plain search is much faster.
_MEDIA = re.compile(r'"type":"(?:input_)?(?:image|image_url|audio|file|document|video_url)"')
# A prompt with no marker was cut if its count is over this many times its text's, plus what a
# template and a provider's instructions for tools may add. Digits and code defeat an estimate.
CUT_RATIO, ESTIMATED_CUT_RATIO, ADDED_TOKENS = 2, 3, 512
DOUBTFUL_RATIO, TEMPLATE_TOKENS = 1.5, 64

MADE_UP_NOTE = (
    "Requests whose text the log cut or left out, which get made-up prompts of their logged "
    "lengths: {:,}."
)
_FILLED_NOTE = (
    "Requests whose text the log cut or left out, filled to their logged lengths with made-up "
    "words: {:,}."
)
_SENT_CUT_NOTE = "Requests whose text the log cut, and which are sent shorter than they were: {:,}."
_DOUBTFUL_NOTE = (
    "Requests sent as logged, though their logged count is over 1.5 times that of their text: {:,}."
)


def whole(request: Request, logged_tokens: int | None, fields: Fields) -> Request:
    """Return the request as it is if its prompt is whole, or else at its logged length."""
    body = request.body
    text = body.json if body else request.own_text or ""
    marked = any(word in text for word in _MARKER_WORDS) and _MARKER.search(text) is not None
    tokens = logged_tokens or 0
    countable = 0 if body and _MEDIA.search(text) else tokens  # A picture's tokens have no text.
    ratio = CUT_RATIO if fields.counter.exact else ESTIMATED_CUT_RATIO
    if not marked and countable <= ratio * request.input_tokens + ADDED_TOKENS:
        if countable > DOUBTFUL_RATIO * request.input_tokens + TEMPLATE_TOKENS:
            fields.tally[_DOUBTFUL_NOTE] += 1
        return request
    if not tokens or request.inputs or (body and body.verbatim):
        fields.tally[_SENT_CUT_NOTE] += 1
        return request
    if body is None or (set(body.prose()) == {REDACTED} and not body.open_ended):
        fields.tally[MADE_UP_NOTE] += 1
        return replace(request, input_tokens=tokens, text=None, messages=(), body=None)
    fields.tally[_FILLED_NOTE] += 1
    return _filled(request, body, tokens, fields)


def _filled(request: Request, body: Body, tokens: int, fields: Fields) -> Request:
    """Put words in each gap. Equal cut texts get equal words, so shared prefixes stay shared."""
    logged = body.fields()
    _drop_lost_media(logged)
    gaps = list(_gaps(logged))
    if not gaps:  # Nothing shows where the text was cut. The end is the least likely to be shared.
        logged = body.with_ending(REDACTED)
        gaps = list(_gaps(logged))
    texts = [holder[key] for holder, key in gaps]

    def with_words(counts: list[int]) -> Request:
        for (holder, key), text, count in zip(gaps, texts, counts, strict=True):
            # A placeholder says nothing of the text, which must then be shared with no request.
            seed = f"{fields.new_key()}" if REDACTED in text else text
            before, *_, after = _MARKER.split(text, maxsplit=1)
            filled = before + _words(seed, count) + _MARKER.sub("", after)
            holder[key] = as_json({"text": filled}) if key == "arguments" else filled
        return fields.counter.measure(replace(request, body=replace(body, json=as_json(logged))))

    missing = max(tokens - with_words([0] * len(gaps)).input_tokens, 0)
    return with_words(_shares(missing, texts))


def _shares(missing: int, texts: list[str]) -> list[int]:
    """Divide the missing tokens among the gaps. Those that give their size get it, if it fits."""
    markers = filter(None, map(_MARKER.search, texts))
    sizes = [int(marker["chars"] or 0) // BYTES_PER_TOKEN for marker in markers]
    if (stated := sum(sizes)) > missing:
        return [size * missing // stated for size in sizes]
    open_places = [place for place, size in enumerate(sizes) if not size]
    open_places = open_places or list(range(len(sizes)))[-1:]
    for order, place in enumerate(open_places):
        sizes[place] += (missing - stated + order) // len(open_places)
    return sizes


def _words(seed: str, count: int) -> str:
    """Draw words of three letters, for which the estimate of tokens is exact too."""
    words = [word for word in vocabulary_of(None).words if len(word) == BYTES_PER_TOKEN - 1]
    chance = random.Random(hashlib.sha256(seed.encode()).digest())
    return " ".join(["", *chance.choices(words, k=count)])


def _gaps(holder: Any) -> Iterator[tuple[Any, int | str]]:
    """Find the strings that hold a marker, each as its list or object and its index or key."""
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, dict | list):
            yield from _gaps(value)
        elif isinstance(value, str) and _MARKER.search(value):
            yield holder, key


def _drop_lost_media(logged: Json) -> None:
    """Replace each picture or file whose data was cut, which no server would take, by a gap."""
    in_messages = "messages" in logged
    for message in objects(logged.get("messages" if in_messages else "input")):
        for part in objects(message.get("content")):
            if _MEDIA.search(text := as_json(part)) and _MARKER.search(text):
                part.clear()
                part.update(type="text" if in_messages else "input_text", text=REDACTED)
