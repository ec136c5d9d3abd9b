import json
import shutil

import pytest

from engine_ref.errors import RequestError
from engine_ref.serve.chat import ChatTemplate
from engine_ref.serve.tokenizer import Tokenizer

TALK = [
    {"role": "user", "content": "Is <b> ≠ 'b'?"},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": "Why?"},
]
DEMANDING = """{{ bos_token }}{{ strftime_now("%%") }}
{% for message in messages %}
    {% if loop.index > 2 %}{% break %}{% endif %}
    {%- generation %}
{{ message | tojson }}
    {% endgeneration %}
{% endfor %}
{% if tools is none and not enable_thinking %}plain{% endif %}{{ eos_token }}"""


def template_of(folder, source):
    (folder / "chat_template.jinja").write_text(source)
    return ChatTemplate(folder)


def test_chats_are_rendered_and_tokenised_as_transformers_does(smollm2, tmp_path):
    from transformers import AutoTokenizer

    oracle = AutoTokenizer.from_pretrained(smollm2)
    ids = Tokenizer(smollm2).encode(ChatTemplate(smollm2).render(TALK), add_special_tokens=False)
    assert ids == oracle.apply_chat_template(TALK, add_generation_prompt=True)["input_ids"]

    shutil.copy(smollm2 / "tokenizer_config.json", tmp_path)
    for thinking in ({"enable_thinking": True}, {"enable_thinking": False}):
        expected = oracle.apply_chat_template(
            TALK, chat_template=DEMANDING, tokenize=False, **thinking
        )
        assert template_of(tmp_path, DEMANDING).render(TALK, False, thinking) == expected


def test_older_configs_name_their_templates_and_spell_out_their_tokens(tmp_path):
    named = [{"name": "rag", "template": "no"}, {"name": "default", "template": "{{ bos_token }}"}]
    config = {"chat_template": named, "bos_token": {"content": "<s>"}, "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert ChatTemplate(tmp_path).render(TALK) == "<s>"


def test_text_parts_are_joined_and_never_run_as_a_template(tmp_path):
    parts = [{"type": "text", "text": "{{ 6 * 7 }}"}, {"type": "text", "text": "b"}]
    template = template_of(tmp_path, "{{ messages[0].content }}")
    assert template.render([{"role": "user", "content": parts}]) == "{{ 6 * 7 }}\nb"


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("", "no chat template"),
        ("{% if %}", "cannot be read"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_a_template_that_cannot_render_says_why(tmp_path, source, complaint):
    with pytest.raises(RequestError, match=complaint):
        template_of(tmp_path, source).render(TALK)


CHOOSY = """{% for message in messages if message.role in ("user", "assistant") %}
{{ message.content | trim | upper }}{{ message.name if message.role == "user" }}
{% endfor %}{{ "think" if enable_thinking }}"""
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f"}}]}


@pytest.mark.parametrize(
    ("message", "variables", "named"),
    [
        ({"role": "developer", "content": "Why?"}, {}, r"messages\[3\], whose role is 'developer'"),
        ({"role": "tool", "content": [{"type": "text", "text": "7"}]}, {}, "'tool'"),
        (
            {"role": "assistant", "content": "Hi", "name": "Bot"},
            {},
            "'name' in a message whose role is 'assistant'",
        ),
        (CALL, {}, "'tool_calls'"),
        (TALK[0], {"enable_thinkng": True}, "'enable_thinkng'"),
        (TALK[0], {"add_generation_prompt": False}, "'add_generation_prompt'"),
    ],
)
def test_what_a_template_would_skip_is_named(tmp_path, message, variables, named):
    with pytest.raises(RequestError, match=named):
        template_of(tmp_path, CHOOSY).check_nothing_is_lost([*TALK, message], True, variables)


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_reasoning_passes_if_the_template_drops_it_on_purpose(tmp_path, field):
    chat = [TALK[0], TALK[1] | {field: "They differ."}, TALK[2]]
    source = "{% for m in messages %}{{ m.content }}{% endfor %}"
    with pytest.raises(RequestError, match=field):
        template_of(tmp_path, source).check_nothing_is_lost(chat)
    template = template_of(tmp_path, source + "{{ messages[-1].reasoning_content }}")
    template.check_nothing_is_lost(chat)
    assert template.render(chat) == template.render(TALK)


def test_what_a_template_uses_or_what_asks_for_nothing_passes(tmp_path):
    echoed = {"role": "assistant", "content": "", "tool_calls": [], "refusal": None}
    chat = [{"role": "user", "content": " hi ", "name": "Ada"}, echoed]
    variables = {"enable_thinking": True, "unknown": False}
    template = template_of(tmp_path, CHOOSY)
    template.check_nothing_is_lost(chat, True, variables)
    assert template.render(chat, True, variables).split() == ["HIAda", "think"]
