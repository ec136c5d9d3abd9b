"""Follows the advice of each reader's refusals, and checks that the file is then read."""

import json

import pytest

from tests.workloads.logs import PLAIN
from tests.workloads.readers.test_call_logs import CURRENT, console, langfuse, litellm
from tests.workloads.samples import lengths, load, save
from tokendyno_errors import UsageError


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


COLUMNS = "input_column=NAME output_column=NAME"
NAMED = {"input_column": "cost.asked", "output_column": "cost.got"}
CALL = {"kind": "call", "cost": {"asked": 9, "got": 4}}
DATES = "time,isl,osl\n01/02/2026 10:00,9,4\n02/03/2026 10:00,9,4\n"
LONG = PLAIN | {"messages": [{"role": "user", "content": "Go on. " * 99}]}


@pytest.mark.parametrize(
    ("text", "given", "advice", "settings"),
    [
        ("asked,got\n9,4\n", {}, COLUMNS, {"input_column": "asked", "output_column": "got"}),
        (lines({"kind": "start"}, CALL, CALL | {"cost": {"asked": None}}), {}, COLUMNS, NAMED),
        (json.dumps({"results": [CALL], "count": 1}), {}, COLUMNS, NAMED),
        (
            lines({"q": "Why?", "a": "So."}),
            {},
            COLUMNS,
            {"input_column": "q", "output_column": "a"},
        ),
        ("isl,input_len,osl\n9,9,4\n", {}, "input_column=NAME", {"input_column": "isl"}),
        ("isl,osl,output_len\n9,4,4\n", {}, "output_column=NAME", {"output_column": "osl"}),
        (
            lines(
                PLAIN | {"input_tokens": 9, "usage": {"prompt_tokens": 9, "completion_tokens": 4}}
            ),
            {},
            "input_column=NAME",
            {"input_column": "input_tokens"},
        ),
        (lines({"isl": 9, "got": 4}), {}, "output_column", {"output_column": "got"}),
        (lines({"isl": 9}), {}, "set output_len", {"output_len": 4}),
        (DATES, {}, "date_order=dmy", {"date_order": "dmy"}),
        (DATES, {}, "date_order=mdy", {"date_order": "mdy"}),
        (lines({"isl": 9, "osl": 4, "hash_ids": [1, 2]}), {}, "block_size=N", {"block_size": 8}),
        ("isl,osl,class\n9,4,å\n".encode("cp1252"), {}, "encoding=cp1252", {"encoding": "cp1252"}),
        (lines(PLAIN), {"batch_size": 1}, "bodies=text", {"bodies": "text"}),
        (lines(litellm(0)), {"batch_size": 1}, "bodies=text", {"bodies": "text"}),
        (lines(langfuse(0)), {"batch_size": 1}, "bodies=text", {"bodies": "text"}),
        (lines(console(0, CURRENT)), {"batch_size": 1}, "bodies=text", {"bodies": "text"}),
        *[
            (lines(PLAIN, LONG), {"context": 64}, f"overflow={policy}", {"overflow": policy})
            for policy in ("clip", "scale", "drop")
        ],
        (
            lines(PLAIN, LONG),
            {"context": 64, "bodies": "verbatim"},
            "Ask for less, or add overflow=drop",
            {"overflow": "drop"},
        ),
    ],
)
def test_a_setting_that_a_refusal_advises_works(tmp_path, text, given, advice, settings):
    path = save(tmp_path, text, "trace")
    with pytest.raises(UsageError, match=advice):
        load(path, **given)
    assert load(path, **given | settings).requests


@pytest.mark.parametrize(
    ("text", "advice", "mended"),
    [
        ("isl,osl,class\n9,4,a,b\n", "Quote values", 'isl,osl,class\n9,4,"a,b"\n'),
        ('isl,osl,class\n9,4,"a\n9,4,b\n', "Close it", 'isl,osl,class\n9,4,"a"\n'),
        (
            json.dumps({"service": "chat", "calls": [{"isl": 9, "osl": 4}]}),
            "Save that list alone",
            json.dumps([{"isl": 9, "osl": 4}]),
        ),
        ("isl;osl;time\n9;4;1.234\n", "commas between fields", "isl,osl,time\n9,4,1.234\n"),
        (
            "time,isl,osl\n2026-01-01T10:00Z,9,4\n2026-01-01T10:01,9,4\n",
            "Give all of them one",
            "time,isl,osl\n2026-01-01T10:00Z,9,4\n2026-01-01T10:01Z,9,4\n",
        ),
        (
            lines(
                {"role": "user", "content": "x" * 36}, {"role": "assistant", "content": "y" * 16}
            ),
            "a line, as a JSON array",
            lines(
                [{"role": "user", "content": "x" * 36}, {"role": "assistant", "content": "y" * 16}]
            ),
        ),
        (
            "conversations\n\"[{'from': 'human'}]\"\n",
            "Export the dataset as JSON Lines",
            lines({"conversations": ["x" * 36, "y" * 16]}),
        ),
    ],
)
def test_a_change_that_a_refusal_advises_works(tmp_path, text, advice, mended):
    with pytest.raises(UsageError, match=advice):
        load(save(tmp_path, text, "trace.csv"))
    assert lengths(load(save(tmp_path, mended, "mended")))[0] == (9, 4)


def test_named_columns_choose_the_lengths_of_a_known_log(tmp_path):
    path = save(tmp_path, lines(langfuse(1, type="SPAN"), langfuse(0)), "log.jsonl")
    named = {"input_column": "usage_details.input", "output_column": "usage_details.output"}
    assert lengths(load(path, **named)) == [(60, 7)]
