"""Conversations in the shapes that public datasets have, and nothing dropped in silence."""

import json

import pytest

from tests.workloads.samples import arrivals, lengths, load, save, save_lines
from tokendyno_errors import WorkloadError
from workloads import json_stream
from workloads.request import Message

TEXTS = ["Name a river.", "The Ebro.", "A longer one?", "The Amazon is far longer."]
MESSAGES = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, TEXTS, strict=True)
]
LENGTHS = {"input_tokens": 10, "output_tokens": 5}

SHAPES = {
    "a bare array": MESSAGES,
    "UltraChat 200k": {"prompt": TEXTS[0], "prompt_id": "7f", "messages": MESSAGES},
    "UltraChat": {"id": "0", "data": TEXTS},
    "WildChat": {"model": "m", "conversation": [each | {"toxic": False} for each in MESSAGES]},
    "Chatbot Arena": {"conversation_a": MESSAGES, "conversation_b": MESSAGES[:2]},
    "Capybara": {
        "conversation": [{"input": TEXTS[at], "output": TEXTS[at + 1]} for at in (0, 2)],
    },
    "HH-RLHF": {
        "chosen": "\n\nHuman: {}\n\nAssistant: {}\n\nHuman: {}\n\nAssistant: {}".format(*TEXTS),
        "rejected": "\n\nHuman: No.",
    },
    "a list in a cell": {"messages": json.dumps(MESSAGES)},
}


def ignored(workload):
    return [note for note in workload.notes if note.startswith("Fields that are ignored")]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_conversation_gives_a_request_for_each_answer_in_any_shape(tmp_path, shape):
    workload = load(save_lines(tmp_path, [SHAPES[shape]] * 2), turns="all")
    assert [len(each.messages) for each in workload.requests] == [1, 3, 1, 3]
    assert [each.after for each in workload.requests] == [None, 0, None, 2]
    assert [each.output_tokens for each in workload.requests[:2]] == [3, 7]
    assert workload.requests[1].messages == tuple(Message(**each) for each in MESSAGES[:3])


@pytest.mark.parametrize("chunk", [3, 2**18])
@pytest.mark.parametrize("layout", ["{0}\n{0}\n", "[\n{0},\n{0}\n]"])
def test_arrays_of_messages_that_end_in_a_question_are_a_request_each(
    tmp_path, monkeypatch, layout, chunk
):
    monkeypatch.setattr(json_stream, "CHUNK_CHARS", chunk)
    workload = load(save(tmp_path, layout.format(json.dumps(MESSAGES[:3], indent=1)), "talks"))
    assert [len(each.messages) for each in workload.requests] == [3, 3]


def test_a_message_a_line_gets_advice_that_keeps_conversations_whole(tmp_path):
    with pytest.raises(WorkloadError, match="as a JSON array of its messages"):
        load(save_lines(tmp_path, MESSAGES))


def test_a_message_with_no_role_is_not_taken_for_a_question(tmp_path):
    with pytest.raises(WorkloadError, match=r"line 1: the message .* has no role"):
        load(save_lines(tmp_path, [[MESSAGES[0], {"content": TEXTS[1]}]]))


def test_an_assistants_message_is_not_sent_as_a_prompt(tmp_path):
    tree = [{"role": "prompter", "text": TEXTS[0]}, {"role": "assistant", "text": TEXTS[1]}]
    workload = load(save_lines(tmp_path, tree))
    assert [each.text for each in workload.requests] == TEXTS[:1]
    assert "Records left out for being an assistant's message: 1." in workload.notes


def test_an_instruction_is_sent_with_its_input_and_as_long_as_its_answer(tmp_path):
    rows = [
        {"instruction": "Translate.", "input": "Hola", "output": "Hello there"},
        {"instruction": "Count.", "context": "", "response": "1 2", "category": "qa"},
    ]
    workload = load(save_lines(tmp_path, rows))
    assert [each.own_text for each in workload.requests] == ["Translate.\n\nHola", "Count."]
    assert [each.output_tokens for each in workload.requests] == [3, 1]


def test_a_benchmarks_turns_are_all_questions(tmp_path):
    path = save_lines(tmp_path, [{"question_id": 81, "turns": TEXTS[::2]}])
    assert [each.own_text for each in load(path).requests] == TEXTS[:1]
    assert {each.role for each in load(path, turns="all").requests[1].messages} == {"user"}


def test_a_system_prompt_and_an_answer_in_columns_are_used_once_named(tmp_path):
    row = {"system_prompt": "Be brief.", "question": TEXTS[0], "response": TEXTS[3]}
    path = save_lines(tmp_path, [row])
    assert ignored(load(path)) == ["Fields that are ignored: 'system_prompt', 'response'."]
    assert "System prompts left out (system_column=NAME sends them): 1." in load(path).notes
    workload = load(path, system_column="system_prompt", output_column="response")
    assert workload.requests[0].messages == (
        Message("system", "Be brief."),
        Message("user", TEXTS[0]),
    )
    assert (workload.output_tokens, ignored(workload)) == (7, [])


@pytest.mark.parametrize("plain_rows", [1, 300])
def test_fields_that_the_first_records_lack_are_used(tmp_path, plain_rows):
    later = [LENGTHS | {"tenant": "acme", "class": "chat", "ts": moment} for moment in (5, 7.5)]
    workload = load(save_lines(tmp_path, [LENGTHS] * plain_rows + later))
    assert (workload.requests[-1].tenant, workload.requests[-1].request_class) == ("acme", "chat")
    assert arrivals(workload)[-3:] == [0, 0, 2.5]
    note = f"Records with no time, which are sent with the record before them: {plain_rows}."
    assert note in workload.notes


def test_records_may_differ_in_how_they_give_a_request(tmp_path):
    rows = [LENGTHS, {"prompt_tokens": 7, "completion_tokens": 2}, {"text": "four", "osl": 3}]
    for order in (rows, rows[::-1]):
        assert sorted(lengths(load(save_lines(tmp_path, order)))) == [(1, 3), (7, 2), (10, 5)]


@pytest.mark.parametrize("first", [{"prompt": ""}, {"prompt": None}, {}])
def test_a_first_record_with_no_prompt_is_named_like_any_other(tmp_path, first):
    rows = [first | {"output_tokens": 5}, {"prompt": "hello", "output_tokens": 7}]
    with pytest.raises(WorkloadError, match=r"line 1: it has no prompt\."):
        load(save_lines(tmp_path, rows))


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ("isl,osl,Model,blank\n1,2,m,\n3,4,m,\n", "'Model'"),
        (",isl,osl,tenant,Tenant\n0,1,2,a,b\n", "'column 1', 'tenant'"),
        (
            '{"isl": 1, "osl": 1}\n{"isl": 1, "osl": 1, "max_tokens": 9, "a": {"b": 0}}',
            "'max_tokens', 'a.b'",
        ),
        ('{"prompt": "a"}\n{"prompt": "b", "question": "c", "delay": 5}', "'question', 'delay'"),
        (json.dumps(SHAPES["WildChat"]), "'conversation[].toxic', 'model'"),
    ],
)
def test_each_field_that_is_not_used_is_named_once(tmp_path, content, names):
    assert ignored(load(save(tmp_path, content, "log"))) == [f"Fields that are ignored: {names}."]


def test_a_question_that_was_never_answered_is_left_out_aloud(tmp_path):
    workload = load(save_lines(tmp_path, [{"conversations": MESSAGES[:3]}]), turns="all")
    assert "Messages left out for following the last answer: 1." in workload.notes


@pytest.mark.parametrize("letter", ["a", "é"])
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("a.jsonl", '{{"prompt": "{0}{0}"}}\n'),
        ("a.txt", "{0}{0}\n"),
        ("a.csv", 'prompt,note\n"{0}\n","{0}"\n'),
    ],
)
def test_a_record_may_reach_the_limit_and_not_pass_it(tmp_path, monkeypatch, name, layout, letter):
    monkeypatch.setattr("workloads.text.MAX_RECORD_BYTES", 2**20)
    half = letter * (2**19 // len(letter.encode()))
    assert len(load(save(tmp_path, layout.format(half[20:]), name)).requests) == 1
    with pytest.raises(WorkloadError, match=r"line \d: this record is over 1 MiB"):
        load(save(tmp_path, layout.format(half + "a"), name))
