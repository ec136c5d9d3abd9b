import codecs
import re
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from harness.plan import defaults
from harness.plan.reading import make_plan
from harness.plan.tables import plan_text
from tokendyno_errors import UsageError

PLAN = """\
model = "synthetic:tiny"
concurrency = [1, 8]
requests = 32
body = { top_p = 0.9 }

[[engines]]
kind = "ref"
grid = { "--max-num-seqs" = [4, 16], "--no-graphs" = [false, true] }

[[engines]]
label = "peer"
kind = "vllm"
flags = "--api-server-count 4"
max_concurrency = 4

[[workloads]]
name = "mixed"

[[workloads]]
label = "sampled"
input_len = 16
output_len = "4-8"
rate = 2.5
duration = "2m"
body = { n = 4 }
engines = ["peer"]
"""


@pytest.fixture
def read(tmp_path):
    def read(text=PLAN, **flags):
        file = tmp_path / "plan.toml"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return make_plan(file, flags)

    return read


def test_a_grid_gives_an_engine_for_each_combination(read):
    assert {engine.label: engine.flags for engine in read().engines} == {
        "ref max-num-seqs=4": ("--max-num-seqs", "4"),
        "ref max-num-seqs=4 no-graphs": ("--max-num-seqs", "4", "--no-graphs"),
        "ref max-num-seqs=16": ("--max-num-seqs", "16"),
        "ref max-num-seqs=16 no-graphs": ("--max-num-seqs", "16", "--no-graphs"),
        "peer": ("--api-server-count", "4"),
    }


def test_a_workload_inherits_the_plans_loads_unless_it_has_its_own(read):
    mixed, sampled = read().workloads
    assert (mixed.concurrency, mixed.requests, mixed.body) == ((1, 8), 32, {"top_p": 0.9})
    assert (sampled.concurrency, sampled.rate) == ((), (2.5,))
    assert (sampled.requests, sampled.duration) == (None, 120)
    assert sampled.body == {"top_p": 0.9, "n": 4}


def test_flags_override_the_plan_and_each_of_its_workloads(read):
    plan = read(concurrency="2, 3", requests=5, model="synthetic:tiny-moe", output_len="7")
    assert plan.model == "synthetic:tiny-moe"
    for workload in plan.workloads:
        assert (workload.concurrency, workload.rate) == ((2, 3), ())
        assert (workload.requests, workload.duration, workload.spec.output_len) == (5, None, "7")


def test_flags_pick_a_plans_engines_and_workloads_by_name(read):
    plan = read(engines=["peer"], workloads=["sampled"])
    assert [engine.max_concurrency for engine in plan.engines] == [4]
    assert [workload.rate for workload in plan.workloads] == [(2.5,)]
    grid_only = read(engines=["ref"])
    assert len(grid_only.engines) == 4
    assert [workload.spec.name for workload in grid_only.workloads] == ["mixed"]


def test_relative_paths_count_from_the_plans_folder(read, tmp_path):
    plan = read(
        'model = "./weights"\nworkloads = ["trace.csv"]\n'
        'engines = [{ kind = "vllm", command = "../env/bin/vllm serve" }]'
    )
    assert plan.model == str(tmp_path / "weights")
    assert plan.workloads[0].spec.name == str(tmp_path / "trace.csv")
    assert plan.engines[0].command == (str(tmp_path.parent / "env/bin/vllm"), "serve")


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + PLAN.encode(),
        PLAN.encode("utf-16"),
        PLAN.replace("\n", "\r\n").encode(),
        PLAN.replace(" = ", "\xa0=\xa0").encode(),
        PLAN.replace("max_concurrency", "Max-Concurrency").replace("model", "MODEL").encode(),
    ],
    ids=["bom", "utf-16", "crlf", "no-break spaces", "key spelling"],
)
def test_a_plan_reads_the_same_however_it_was_saved(read, saved):
    assert read(saved) == read()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("concurency = 4", "no key 'concurency'. Did you mean 'concurrency'?"),
        ('[[engine]]\nkind = "ref"', "Did you mean 'engines'?"),
        ('[[engines]]\nkind = "ref"\nflag = "-x"', "Did you mean 'flags'?"),
        ('[[workloads]]\nname = "chat"\nrepeats = 2', "Workload 1 of"),
        ('repeats = "many"', "repeats = 'many'. Expected a whole number."),
        ("repeats = 0", "Expected a whole number from 1."),
        ('endpoint = "rerank"', "Choose from: chat, completions, "),
        ("concurrency = [0]", "above zero"),
        ("concurrency = []", "empty list"),
        ("rate = nan", "above zero"),
        ("concurrency = 1\nrate = 1", "one of concurrency, rate and replay"),
        ("requests = 1\nduration = 1", "one of requests"),
        ('duration = "3 weeks"', "cannot use duration"),
        ('slo = "fast"', "not an SLO limit"),
        ('engines = ["ref", "ref"]', "Two engines are called 'ref'"),
        ('workloads = ["chat", "chat"]', "Two workloads"),
        ("engines = [3]", "must be a table"),
        ('engines = ["vllm"]\n[[workloads]]\nengines = ["vlm"]', "Did you mean 'vllm'?"),
        ('[[engines]]\nkind = "ref"\ngrid = { "--x" = 3 }', "a list of values"),
        ("# Nothing.", "is empty"),
        ("model = [", "not valid TOML"),
        ("format = 2", "Upgrade tokendyno"),
    ],
)
def test_a_mistake_in_a_plan_is_named(read, text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        read(text)


def test_a_huge_grid_is_refused_before_it_is_built(read):
    grid = ", ".join(f"f{flag} = [1, 2, 3, 4]" for flag in range(30))
    with pytest.raises(UsageError, match="the limit is 1,000"):
        read(f'[[engines]]\nkind = "ref"\ngrid = {{ {grid} }}')


def test_no_plan_compares_continuous_with_static_batching_and_the_installed_peers(monkeypatch):
    monkeypatch.setattr(defaults, "installed_kinds", lambda: ["ref", "llamacpp"])
    monkeypatch.setattr(defaults, "gpus", list)
    on_cpu = make_plan()
    assert [engine.label for engine in on_cpu.engines] == ["ref", "static", "llamacpp"]
    assert on_cpu.model == "HuggingFaceTB/SmolLM2-135M-Instruct"
    monkeypatch.setattr(defaults, "gpus", lambda: ["a GPU"])
    assert max(on_cpu.workloads[0].concurrency) < max(make_plan().workloads[0].concurrency)


def test_a_running_server_needs_no_model():
    assert make_plan(flags={"engines": ["http://127.0.0.1:1"]}).model is None


def test_a_resolved_plan_reads_back_the_same(read, tmp_path):
    plan = read()
    assert read(plan_text(plan, tmp_path)) == plan


TEXT = st.text(st.characters(exclude_categories=["Cs"])).filter(lambda text: text != "null")
VALUES = st.recursive(
    st.none() | TEXT | st.booleans() | st.integers(-(2**40), 2**40) | st.floats(allow_nan=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=5,
)


@example(body={"stop": ["\xa0=\xa0", "\r\n", "\x7f"], "top_k": None})
@example(body={"top_k": None, "schema": {"type": "null", "enum": [None]}})
@given(body=st.dictionaries(TEXT, VALUES, max_size=3))
def test_any_body_survives_being_written(tmp_path_factory, body):
    file = tmp_path_factory.getbasetemp() / "body.toml"
    plan = make_plan(flags={"engines": ["http://127.0.0.1:1"], "body": body})
    file.write_bytes(plan_text(plan, file.parent).encode())
    assert make_plan(file) == plan


def test_a_grid_with_nulls_gives_the_same_engines_after_being_written(tmp_path):
    flags = {"engines": [{"kind": "vllm", "grid": {"--config": [None, {"a": None}, 2]}}]}
    file = tmp_path / "plan.toml"
    file.write_text(plan_text(make_plan(flags=flags, spread=False), tmp_path))
    assert make_plan(file).engines == make_plan(flags=flags).engines


def test_an_argument_that_is_not_utf8_does_not_stop_the_plan_being_written(tmp_path):
    plan = make_plan(flags={"engines": ["ref"], "model": "caf\udce9"})
    assert 'model = "caf?"' in plan_text(plan, tmp_path)


def test_a_body_in_json_takes_more_fields_from_a_flag(tmp_path):
    file = tmp_path / "plan.toml"
    file.write_text("""engines = "http://127.0.0.1:1"\nbody = '{"a": [null]}'""")
    assert make_plan(file, flags={"body": {"n": 2}}).workloads[0].body == {"a": [None], "n": 2}


def test_a_stored_plan_names_no_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    flags = {"engines": ["ref"], "model": f"{tmp_path}/weights", "workloads": ["trace.csv"]}
    text = plan_text(make_plan(flags=flags), Path("runs/one"))
    assert 'model = "~/weights"' in text
    assert 'name = "../../trace.csv"' in text


def test_a_program_in_the_home_folder_is_found_again_from_the_stored_plan(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    engine = {"kind": "vllm", "command": [f"{tmp_path}/venv/bin/vllm"]}
    plan, file = make_plan(flags={"engines": [engine]}), tmp_path / "plan.toml"
    file.write_text(plan_text(plan, tmp_path))
    assert '"~/venv/bin/vllm"' in file.read_text()
    assert make_plan(file).engines == plan.engines


def test_tags_are_text_and_the_flags_add_to_the_plans(tmp_path):
    file = tmp_path / "plan.toml"
    file.write_text('tags = { Build = 7, nightly = true, day = 2026-01-02, commit = "old" }\n')
    tags = make_plan(file, {"engines": ["ref"], "tags": {"commit": "new"}}).tags
    assert tags == {"Build": "7", "nightly": "true", "day": "2026-01-02", "commit": "new"}
    for wrong in {" ": "x"}, {"a": ["b"]}, "commit=new":
        with pytest.raises(UsageError, match="tag"):
            make_plan(file, {"engines": ["ref"], "tags": wrong})


def test_a_revision_becomes_part_of_the_models_name():
    flags = {"model": "some/model", "revision": "v2", "engines": ["ref"]}
    assert make_plan(flags=flags).model == "some/model@v2"
    with pytest.raises(UsageError, match="plain Hub id"):
        make_plan(flags=flags | {"model": "synthetic:tiny"})
