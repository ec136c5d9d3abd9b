"""Small chat templates that write tool calls as each family's own template does."""

import json
import shutil

from tokenizers import Tokenizer

HEAD = """{% if tools %}Tools: {{ tools | tojson }}
{% endif %}{% for message in messages %}<|im_start|>{{ message.role }}"""
TAIL = """<|im_end|>
{% endfor %}<|im_start|>assistant"""
NINE = """{{ raise_exception("Ids have nine characters") if call.id | length != 9 }}"""

QWEN = r"""{{ "\n" + message.content }}{% for call in message.tool_calls or [] %}
{{ "\n" if message.content or not loop.first }}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}"""
LLAMA = r"""{{ "<|end_header_id|>\n\n" }}{% if "tool_calls" in message %}
{% set call = message.tool_calls[0].function %}
{"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}
{%- else %}{{ message.content }}{% endif %}"""
MISTRAL = f"""{{% if message.tool_calls %}}[TOOL_CALLS] [{{% for call in message.tool_calls %}}
{NINE}{{{{ call.function | tojson }}}}{{{{ "]" if loop.last else ", " }}}}
{{%- endfor %}}{{% else %}}{{{{ message.content }}}}{{% endif %}}"""
MISTRAL_ARGS = """{{ message.content }}{% for call in message.tool_calls or [] %}
[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}
{%- endfor %}"""

# Each has a template's body, added tokens and special tokens.
FAMILIES = {
    "qwen": (QWEN, ["<tool_call>", "</tool_call>", "<think>"], []),
    "qwen, spelt out": (QWEN, ["<think>"], []),
    "llama": (LLAMA, [], ["<|python_tag|>"]),
    "mistral": (MISTRAL, [], ["[TOOL_CALLS]"]),
    "mistral with args": (MISTRAL_ARGS, [], ["[TOOL_CALLS]", "[ARGS]"]),
}


def write_tool_model(tiny, folder, body, added=(), special=()):
    """Copy the tiny model, with this template. Its last few words make way for the new tokens."""
    for name in ("config.json", "tokenizer_config.json"):
        shutil.copy(tiny / name, folder)
    (folder / "chat_template.jinja").write_text(HEAD + body + TAIL)
    saved = json.loads((tiny / "tokenizer.json").read_text())
    model = saved["model"]
    for _ in range(len(added) + len(special)):
        del model["vocab"]["".join(model["merges"].pop())]
    tokenizer = Tokenizer.from_str(json.dumps(saved))
    tokenizer.add_tokens(list(added))
    tokenizer.add_special_tokens(list(special))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
