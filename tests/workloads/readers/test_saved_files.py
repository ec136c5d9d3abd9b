"""Files as people save them give the clean file's result, or a message with the line and cause."""

import gzip
import re

import pytest

from tests.workloads.samples import FILES, arrivals, lengths, load, save
from tokendyno_errors import UsageError

AZURE = (FILES / "azure.csv").read_text()
HEADER, *ROWS = AZURE.splitlines(True)
SEMICOLONS = AZURE.replace(",", ";")

ENCODINGS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}

SPELLINGS = {
    "semicolons and decimal commas": SEMICOLONS.replace(".", ","),
    "tabs": AZURE.replace(",", "\t"),
    "header": " timestamp , Context Tokens ,generated_tokens\n" + "".join(ROWS),
    "titles": "sep=,\nTrace of 16 Nov, cluster 2\n\n" + AZURE,
    "empty rows": AZURE.replace("40\n", "40\n,,\n  \n\n"),
    "totals": AZURE + "Total,5630,500\n",
    "unsorted": HEADER + "".join(reversed(ROWS)),
    "thousands commas": AZURE.replace("1250", '"1,250"').replace("4000", '"4,000"'),
    "thousands points": SEMICOLONS.replace("1250", "1.250").replace("4000", "4.000"),
    "thousands spaces": AZURE.replace("1250", "1\u00a0250"),
    "floats": AZURE.replace(",300,", ",300.0,").replace("4000", "4.0E+03"),
    "day first": AZURE.replace("2023-11-16", "16/11/2023"),
    "month first": AZURE.replace("2023-11-16", "11/16/23"),
    "either first, all on one day": AZURE.replace("2023-11-16", "01/02/2023"),
    "month by name": re.sub(r"2023-11-16 0([^,]+)", r'"Nov 16, 2023 \1 PM"', AZURE),
    "time zones": AZURE.replace("0,", "0Z,", 1)
    .replace("09:00:01.7500000", "10:00:01.75+01:00")
    .replace("04.0000000", "04+00:00")
    .replace("10.2500000", "10.25 UTC"),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("name", ["azure.csv", "sharegpt.json", "prompts.txt", "mix.toml"])
def test_any_encoding_reads_like_utf8(tmp_path, name, encoding):
    content = ENCODINGS[encoding]((FILES / name).read_text(encoding="utf-8"))
    assert load(save(tmp_path, content, name)).hash == load(name).hash


@pytest.mark.parametrize(
    "prompt",
    ["¿Qué?", "€5 or £4?", "Ã©tÃ©", "\x1b[31mred\x1b[0m", "a +AGE- b ~{<:Ky~}", "é" * 2**20],
    ids=lambda prompt: ascii(prompt[:9]),
)
@pytest.mark.parametrize("before", ["", "model = 1 " * 2**17], ids=["at once", "far in"])
def test_utf8_is_never_taken_for_another_encoding(tmp_path, before, prompt):
    text = f"A{before}{prompt}"
    assert load(save(tmp_path, text.encode(), "prompts.txt")).requests[0].text == text


@pytest.mark.parametrize(
    ("encoding", "prompt"), [("cp1251", "Привет мир"), ("cp1252", "€5 café"), ("gbk", "你好")]
)
@pytest.mark.parametrize(
    ("name", "form"),
    [("a.csv", "prompt\n{}\n"), ("a.jsonl", '{{"prompt": "{}"}}'), ("a.txt", "{}")],
)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, encoding, prompt, name, form):
    path = save(tmp_path, form.format(prompt).encode(encoding), name)
    with pytest.raises(UsageError, match=r"encoding utf-8\. .* as in encoding=cp1252"):
        load(path)
    named = load(path, encoding=encoding)
    assert named.requests[0].text == prompt
    assert named == load(save(tmp_path, form.format(prompt), name))


def test_one_bad_byte_far_into_a_file_is_refused(tmp_path):
    content = "isl,osl,note\n" + "1,2,é\n" * 20_000
    with pytest.raises(UsageError, match="encoding utf-8"):
        load(save(tmp_path, content.encode() + b"1,2,\xe9\n"))


def test_a_mix_may_have_no_break_spaces_around_its_equals_signs(tmp_path):
    pasted = (FILES / "mix.toml").read_text(encoding="utf-8").replace(" = ", "\xa0=\xa0")
    assert load(save(tmp_path, pasted, "mix.toml")).hash == load("mix.toml").hash


def test_a_bom_wins_over_the_named_encoding(tmp_path):
    path = save(tmp_path, "Привет".encode("utf-8-sig"), "prompts.txt")
    assert load(path, encoding="cp1251").requests[0].text == "Привет"


@pytest.mark.parametrize("encoding", ["klingon", "base64"])
def test_an_unknown_encoding_is_refused(encoding):
    with pytest.raises(UsageError, match=f"no text encoding '{encoding}'"):
        load("azure.csv", encoding=encoding)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_any_spelling_reads_like_the_clean_table(tmp_path, spelling):
    assert load(save(tmp_path, SPELLINGS[spelling])).requests == load("azure.csv").requests


def test_a_row_of_totals_is_left_out_aloud(tmp_path):
    workload = load(save(tmp_path, "id,isl,osl\na,10,2\nb,30,4\nTotal,40,6\n"))
    assert (lengths(workload), workload.notes) == (
        [(10, 2), (30, 4)],
        ("Rows of totals left out: 1.", "Fields that are ignored: 'id'."),
    )


def test_decimal_commas_in_times(tmp_path):
    workload = load(save(tmp_path, "time_s;isl;osl\n1,250;1.500;2\n2,5;2.000;4\n"))
    assert (arrivals(workload), lengths(workload)) == ([0, 1.25], [(1500, 2), (2000, 4)])


def test_one_date_anywhere_in_the_file_settles_day_and_month(tmp_path):
    content = "date,isl,osl\n01/02/2024 00:00,1,1\n02/02/2024 00:00,1,1\n"
    path = save(tmp_path, content)
    with pytest.raises(UsageError, match=r"line 2: .*date_order=dmy"):
        load(path)
    assert load(path, date_order="mdy").duration_s == 31 * 86400
    assert load(save(tmp_path, content + "13/02/2024 00:00,1,1\n")).duration_s == 12 * 86400


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (AZURE.replace("1250", "n/a"), "line 3: ContextTokens is 'n/a'"),
        (AZURE.replace("1250", ""), "line 3: ContextTokens has no value"),
        (AZURE.replace("1250", "-5"), "line 3: .* not a whole number"),
        (AZURE.replace("1250", "1.250"), "line 3: .* not a whole number"),
        (AZURE.replace("1250", "1,250"), "line 3: it has 4 fields, and the header has 3"),
        (AZURE.replace(",80,7", ",80"), "line 4: GeneratedTokens has no value"),
        (AZURE.replace("04.0000000", "04Z"), "line 4: .* only some rows have a time zone"),
        (AZURE.replace("2023-11-16 09:", ""), "line 2: TIMESTAMP .* not a date"),
        (SEMICOLONS.replace("4000", "4.000"), "line 5: .* could mark decimals or thousands"),
        ('isl,osl,note\n1,2,"oops\n3,4,b\n5,6,c\n', "line 2: a quote that opens here"),
        ('prompt\nfine\n"oops\nlost\n', "line 3: .* quote left open"),
        ("isl,input_tokens,osl\n1,2,3\n", "has both 'input_tokens' and 'isl'"),
        ("isl,ISL,osl\n1,2,3\n", "two columns are called"),
        ("isl,osl\n5,0\n", "no usable request"),
        (HEADER, "holds no requests"),
        ("\n", "is empty"),
        ('{"isl": 1, "osl": 1}\n\n{"isl": 1, "osl": }\n{"isl": 1}\n', "line 3: .* not valid JSON"),
        ('{"isl": 1, "osl": 1}\n{"isl": true, "osl": 1}\n', "line 2: isl is True"),
        ('{"isl": 1, "osl": 1}\n7\n', "line 2: a record must be a JSON object"),
        ('[{"isl": 1, "osl": 1},\n {"isl": 1, "osl": 1}\n', "cut off"),
        ('{"isl": ' + "[" * 100_000, "nested too deep"),
        (gzip.compress(AZURE.encode())[:-12], "cut-off gzip"),
        (b"PK\x03\x04\x14\x00\x00\x00\x08\x00", "not a text file"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "\n" not in value else "",
)
def test_what_cannot_be_read_gets_its_line_and_cause(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        load(save(tmp_path, content))


@pytest.mark.parametrize("opening", ["", '{"prompt": "'])
def test_an_endless_line_is_refused(tmp_path, monkeypatch, opening):
    monkeypatch.setattr("workloads.text.MAX_RECORD_BYTES", 2**20)
    with pytest.raises(UsageError, match=r"line 1: .* over 1 MiB"):
        load(save(tmp_path, opening + "a" * 2**22, "prompts"))
