"""Lists the known file formats, and recognises them by the columns of a file's first rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from workloads.readers import columns
from workloads.readers.agents import read_agent_trace
from workloads.readers.bodies import is_anthropic_log, is_body, read_body
from workloads.readers.call_logs import CALL_LOGS
from workloads.readers.columns import Row, key_of
from workloads.readers.conversations import (
    is_conversation,
    prompt_key,
    read_dataset,
    read_lengths_or_prompt,
    read_prompt,
    read_sharegpt,
)
from workloads.readers.fields import Fields, is_prose, prompt_keys
from workloads.readers.length_traces import Keyed, read_bailian, read_lengths
from workloads.spec import WorkloadSpec


@dataclass(frozen=True)
class Format:
    name: str
    signature: str  # Columns that its rows have.
    read: Callable[[Row, Fields], Iterator[Keyed]]
    time_unit: str | None = None
    session_column: str | None = None  # "none" if a replay ignores the format's sessions.
    has_own_columns: bool = False  # Its reader finds the lengths, time and tenant by itself.


FORMATS = (
    Format("Azure LLM inference trace", "TIMESTAMP ContextTokens GeneratedTokens", read_lengths),
    Format("BurstGPT trace", "Timestamp Request_tokens Response_tokens", read_lengths, "s", "none"),
    Format("Qwen-Bailian trace", "chat_id parent_chat_id input_length", read_bailian, "s", "none"),
    Format("Mooncake trace", "input_length output_length hash_ids", read_lengths_or_prompt, "ms"),
    Format("Sessions", "session_id delay input_length", read_lengths_or_prompt, "ms"),
    Format("ShareGPT conversations", "conversations", read_sharegpt),
    Format("ShareGPT conversations", "conversation", read_sharegpt),
    Format("OpenAI batch", "custom_id url", read_prompt),  # With bodies=text.
)
BATCH = Format("OpenAI batch of request bodies", "", read_body)
BODIES = Format("Request bodies", "", read_body)
MESSAGES = Format("Anthropic Messages requests", "", partial(read_body, plain_chat="messages"))
AGENTS = Format("Agent trace", "", read_agent_trace)
DATASET = Format("Conversations", "", read_dataset)
PROMPTS = Format("Prompts", "", read_prompt)
LENGTHS = Format("Request lengths", "", read_lengths_or_prompt)


def recognise(sample: list[Row], spec: WorkloadSpec) -> Format | None:
    """Recognise the format from several rows, because the first may lack a field."""
    for log in CALL_LOGS:
        if any(map(log.has, sample)):
            return Format(log.name, "", log.read, has_own_columns=True)
    if spec.input_column:
        return _by_named_column(sample, key_of(spec.input_column))
    present = {key for row in sample for key in row.names}
    if spec.bodies != "text" and present >= {"customid", "url"}:
        return BATCH
    if spec.bodies == "verbatim" or (spec.bodies != "text" and any(map(is_body, sample))):
        return MESSAGES if is_anthropic_log(sample) else BODIES
    for known in FORMATS:
        if present.issuperset(map(key_of, known.signature.split())):
            return known
    found = next(filter(None, map(_by_values, sample)), None)
    return found or (None if present.isdisjoint(columns.MESSAGES + columns.PROMPT) else PROMPTS)


def _by_named_column(sample: list[Row], key: str) -> Format:
    value = next((row[key] for row in sample if row.first([key])), None)
    if key in columns.CONVERSATION and is_conversation(key, value):
        return DATASET
    return PROMPTS if is_prose(value) else LENGTHS


def _by_values(row: Row) -> Format | None:
    if is_prose(row.get(prompt_key(row, None) or "")):
        return PROMPTS
    if any(key in row for key in columns.INPUT) or prompt_keys(row):
        return LENGTHS
    if isinstance(row.get("requests"), list):
        return AGENTS
    key = row.first(columns.CONVERSATION)
    is_dataset = row.first(columns.INSTRUCTION) or (key and is_conversation(key, row[key]))
    return DATASET if is_dataset else None
