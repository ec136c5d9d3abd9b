"""Request bodies as a gateway would log them."""

import json

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA", "detail": "low"}}
CALL = {
    "id": "c1",
    "type": "function",
    "function": {"name": "weather", "arguments": '{"city":"Oslo"}'},
}

PLAIN = {"model": "gpt", "messages": [{"role": "user", "content": "Hej på dig"}], "max_tokens": 6}
TOOLS = {
    "model": "gpt",
    "messages": [
        {"role": "user", "content": "Is it raining in Oslo, and in Rome?"},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "It rains in Oslo."},
    ],
    "tools": [WEATHER],
    "tool_choice": "required",
    "temperature": 0.3,
    "seed": 7,
    "user": None,
}
SCHEMA = {
    "model": "gpt",
    "messages": [{"role": "user", "content": "Name a city."}],
    "response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}},
    "max_completion_tokens": 200,
}
IMAGE = {
    "model": "gpt",
    "messages": [{"role": "user", "content": [{"type": "text", "text": "What is it?"}, PICTURE]}],
    "top_p": 0.9,
    "max_tokens": 4,
}
COMPLETION = {"model": "gpt", "prompt": "Once upon a time", "stop": ["\n"], "max_tokens": 5}
EMBEDDING = {"model": "embed", "input": ["one two three four five", "six"]}
RESPONSE = {"model": "gpt", "input": "Say hello.", "max_output_tokens": 16}

AGENT = {
    "model": "claude",
    "max_tokens": 200,
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "messages": [
        {"role": "user", "content": "Is it raining in Oslo, and in Rome?"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Oslo first.", "signature": "c2ln"},
                {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Oslo"}},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "It rains."}],
        },
    ],
    "tools": [{"name": "weather", "input_schema": CITY}],
    "tool_choice": {"type": "any"},
}


def write_log(folder, records, name="log.jsonl"):
    path = folder / name
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
