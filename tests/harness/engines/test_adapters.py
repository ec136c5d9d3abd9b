"""The command lines, on a GPU that only pretends to be there."""

import asyncio
import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from harness.devices.nvidia import Gpu
from harness.engines import adapter as adapter_module
from harness.engines import memory_budget
from harness.engines import spec as spec_module
from harness.engines.adapters import llamacpp
from harness.engines.engine import command_line
from harness.engines.flags import Flags
from harness.engines.limits import Limits
from harness.engines.memory_budget import Footprint, divide, share_device
from harness.engines.registry import adapter_of
from harness.engines.spec import EngineSpec, adapter_for, parse_spec
from harness.models.quantisation import named_scheme
from harness.models.resolve import resolve
from harness.paths import cache_dir

GIB = 1 << 30
LIMITS = Limits(model="synthetic:mistral-7b", context=384, slots=256, kv_bytes=16 * GIB)
FOUR = [parse_spec(text) for text in ("ref", "vllm", "tuned=vllm -O3", "llamacpp")]


@pytest.fixture(autouse=True)
def card(monkeypatch):
    def install(gib):
        gpu = Gpu(index=0, name="card", uuid="", total_bytes=gib * GIB, free_bytes=gib * GIB)
        for module in (spec_module, memory_budget):
            monkeypatch.setattr(module, "gpus", lambda *_: [gpu])

    install(139)
    monkeypatch.setenv("PATH", "")
    return install


def launch(text, limits=LIMITS, **fields):
    return adapter_for(replace(parse_spec(text), **fields), limits).launch(Path("weights"), 8000)


def labels(shared):
    return [[spec.label for spec in group] for group in shared.groups]


def test_every_engine_gets_the_same_limits():
    for kind in ("ref", "vllm", "llamacpp"):
        assert launch(kind).settings == {
            "dtype": "bfloat16",
            "context": "512",
            "slots": "256",
            "KV memory": "16,384 MiB",
            "prefix cache": "on",
        }
    assert Flags(launch("ref").command).number("--kv-cache-bytes") == 16 * GIB
    assert Flags(launch("vllm").command).number("--kv-cache-memory-bytes") == 16 * GIB
    assert Flags(launch("llamacpp").command).number("--ctx-size") == 256 * 512


@pytest.mark.parametrize(
    ("kind", "flag"),
    [
        ("ref", "--no-prefix-cache"),
        ("vllm", "--no-enable-prefix-caching"),
        ("llamacpp", "--no-cache-prompt"),
    ],
)
def test_the_prefix_cache_can_be_off(kind, flag):
    started = launch(kind, replace(LIMITS, prefix_cache=False))
    assert flag in started.command and started.settings["prefix cache"] == "off"


def test_the_users_flags_win_in_any_spelling():
    started = launch("vllm --max_num_seqs=8 --no-enable-prefix-caching --port 9")
    assert not {"--max-num-seqs", "--enable-prefix-caching", "8000"} & set(started.command)
    assert (started.settings["slots"], started.port) == ("8", 9)
    started = launch("llamacpp -np 4 -ngl 10")
    assert not {"--parallel", "--n-gpu-layers"} & set(started.command)
    assert Flags(started.command).number("--ctx-size") == 4 * 512


def test_vllm_starts_beside_others_unless_the_user_sizes_it():
    assert float(Flags(launch("vllm").command).value("--gpu-memory-utilization")) < 0.05
    assert launch("a=vllm").env["VLLM_CACHE_ROOT"] != launch("b=vllm").env["VLLM_CACHE_ROOT"]
    own = "own=vllm --gpu-memory-utilization 0.9"
    assert "--kv-cache-memory-bytes" not in launch(own).command
    assert labels(share_device([FOUR[0], parse_spec(own), FOUR[3]], LIMITS)) == [
        ["ref", "llamacpp"],
        ["own"],
    ]


@pytest.mark.parametrize(
    ("command", "before_model"),
    [
        ((), "serve"),
        (("/other/bin/vllm",), "serve"),
        (("python", "-m", "vllm.entrypoints.openai.api_server"), "--model"),
    ],
)
def test_vllm_is_given_its_model_as_its_command_wants(command, before_model):
    words = launch("vllm", command=command).command
    assert words[words.index("weights") - 1] == before_model


def test_vllm_is_told_where_profiles_go(tmp_path):
    flags = Flags(launch("vllm", replace(LIMITS, profile_dir=tmp_path)).command)
    assert json.loads(flags.value("--profiler-config"))["torch_profiler_dir"] == str(tmp_path)


def test_llamacpp_gets_only_the_flags_that_its_build_has():
    usage = "-fa, --flash-attn  enable it\n-ngl, --n-gpu-layers N\n--fit-target N\n--metrics "
    command = launch("llamacpp", command=("/bin/sh", "-c", f"echo '{usage}'")).command
    assert command[-4:] == ("--metrics", "--n-gpu-layers", "999", "--flash-attn")


UNEVEN = replace(LIMITS, slots=64, uneven=True)


@pytest.mark.parametrize(
    ("text", "limits", "unified", "told_to_compare"),
    [
        ("llamacpp", UNEVEN, True, False),
        ("llamacpp", replace(UNEVEN, uneven=False), False, False),
        ("llamacpp", replace(UNEVEN, context=1280), True, False),
        ("llamacpp", replace(UNEVEN, context=2048, slots=4), False, True),
        ("llamacpp", replace(UNEVEN, context=1024, slots=128), False, True),
        ("llamacpp -c 8192", UNEVEN, False, True),
        ("llamacpp -kvu", replace(UNEVEN, context=2048), True, False),
        ("llamacpp --no-kv-unified", UNEVEN, False, False),
    ],
)
def test_llamacpp_unifies_its_kv_cache_where_that_wins(text, limits, unified, told_to_compare):
    started = launch(text, limits)
    assert len({"--kv-unified", "-kvu"} & set(started.command)) == unified
    assert any("share one KV cache" in note for note in started.notes) == unified
    assert any("Compare" in note for note in started.notes) == told_to_compare


def test_llamacpp_keeps_its_kv_cache_split_on_a_cpu(monkeypatch):
    monkeypatch.setattr(spec_module, "gpus", lambda *_: [])
    assert "--kv-unified" not in launch("llamacpp", UNEVEN).command


@pytest.mark.parametrize("usage", ["-kvu, --kv-unified ", "--kv-unified, --no-kv-unified "])
def test_any_llamacpp_build_can_be_kept_from_unifying(usage):
    build = ("/bin/sh", "-c", f"echo '{usage}'")
    assert "--kv-unified" in launch("llamacpp", UNEVEN, command=build).command
    command = launch("llamacpp --no-kv-unified", UNEVEN, command=build).command
    assert "--kv-unified" not in command
    assert ("--no-kv-unified" in command) == ("--no-kv-unified" in usage)


def test_llamacpp_says_when_it_cannot_hold_every_stream():
    started = launch("llamacpp", replace(LIMITS, kv_bytes=4 * GIB))
    assert started.settings["slots"] == "64" and "KV memory holds no more" in started.notes[0]
    assert "256 requests at a time" in launch("llamacpp", replace(LIMITS, slots=512)).notes[0]


@pytest.mark.parametrize(
    ("features", "warnings"),
    [
        ("CPU : SSE3 = 1 | OPENMP = 1", ["does not use the GPU", "lacks AVX"]),
        ("CPU : SSE3 = 1 | AVX = 1 | AVX2 = 1", ["does not use the GPU"]),
        ("CUDA : ARCHS = 900 | CPU : SSE3 = 1", []),
    ],
)
def test_a_llamacpp_build_that_is_unfair_to_it_is_named(features, warnings, monkeypatch):
    monkeypatch.setattr(llamacpp, "cpu_has_avx", lambda: True)
    notes = adapter_for(FOUR[3], LIMITS).handicaps(f"system_info: n_threads = 2 | {features}")
    assert all(warning in note for warning, note in zip(warnings, notes, strict=True))


@pytest.mark.parametrize(
    ("log", "devices", "warned"),
    [
        ("load_tensors: CPU_Mapped model buffer size = 5 MiB", "", True),
        ("load_tensors: CUDA0 model buffer size = 5 MiB", "", False),
        ("ggml_cuda_init: failed to initialize CUDA: no CUDA-capable device", "", True),
        ("", "Available devices:", True),
        ("", "Available devices: CUDA0: a card", False),
    ],
)
def test_llamacpp_off_the_gpu_is_named_without_a_system_info_line(log, devices, warned):
    build = ("/bin/sh", "-c", f'[ "$0" = --help ] && echo --list-devices || echo "{devices}"')
    notes = adapter_for(replace(FOUR[3], command=build), LIMITS).handicaps(log)
    assert ["does not use the GPU" in note for note in notes] == [True] * warned


def test_a_dry_run_writes_no_weights():
    shown = [command_line(spec, LIMITS) for spec in FOUR]
    assert all(any("mistral-7b" in word for word in command) for command in shown)
    assert not list(cache_dir().glob("**/*mistral*/*.safetensors"))


def test_the_kv_budget_is_what_the_workload_needs():
    limits = replace(LIMITS, kv_bytes=None)
    per_token = 2 * 32 * 8 * 128 * 2
    assert 1 <= share_device(FOUR[:3], limits).limits.kv_bytes / (256 * 384 * per_token) < 1.05
    assert share_device(FOUR, limits).limits.kv_bytes == 256 * 512 * per_token


def test_engines_load_together_as_far_as_they_fit(card):
    specs = [*FOUR, EngineSpec(label="far", url="http://127.0.0.1:1")]
    assert labels(share_device(specs, LIMITS)) == [["ref", "vllm", "tuned", "llamacpp", "far"]]
    card(78)
    shared = share_device(specs, LIMITS)
    assert labels(shared) == [["ref", "vllm", "far"], ["tuned", "llamacpp"]]
    assert "in turn" in shared.notes[0]


@pytest.mark.parametrize(
    ("budget", "shared", "said"), [(9, 0, None), (5, 0, "may wait"), (5, 6, "which is enough if")]
)
def test_only_kv_memory_that_falls_well_short_gets_a_warning(budget, shared, said):
    need = Footprint(spec=FOUR[0], fixed_bytes=GIB, kv_bytes=10 * GIB, shared_bytes=shared * GIB)
    notes = divide([need], replace(LIMITS, kv_bytes=budget * GIB), 80 * GIB).notes
    assert [said in note for note in notes] == ([True] if said else [])


def test_a_workload_too_large_for_the_card_gets_what_there_is(card):
    card(24)
    shared = share_device(FOUR[:2], replace(LIMITS, kv_bytes=None))
    assert 4 * GIB < shared.limits.kv_bytes < 7 * GIB and "may wait" in shared.notes[0]
    assert labels(shared) == [["ref"], ["vllm"]]


def test_prompts_that_come_back_get_what_room_the_group_leaves():
    small = replace(LIMITS, kv_bytes=None, slots=1, cache_tokens=8192)
    assert GIB < share_device(FOUR, small).limits.kv_bytes < 1.2 * GIB
    shared = share_device(FOUR, replace(small, cache_tokens=10**7))
    assert len(shared.groups) == 1 and 15 * GIB < shared.limits.kv_bytes < 18 * GIB
    assert "evicted" in shared.notes[0]


def test_llamacpp_has_its_host_cache_only_where_that_pays():
    def host_cache(**limits):
        return Flags(launch("llamacpp", replace(LIMITS, **limits)).command).number("--cache-ram")

    assert host_cache(cache_tokens=1000) > 0
    assert host_cache() == host_cache(cache_tokens=1000, verbatim=True) == 0


def graph_sizes(text="vllm", **limits):
    words = launch(text, replace(LIMITS, **limits)).command
    after = words[words.index("--cudagraph-capture-sizes") + 1 :]
    return [int(word) for word in itertools.takewhile(str.isdecimal, after)]


def test_vllm_has_a_graph_for_every_step_that_the_load_can_make():
    assert graph_sizes()[-1] == 8192 and set(range(8, 257, 8)) <= set(graph_sizes())
    assert graph_sizes(slots=1, kv_tokens=100)[-1] == 512
    assert graph_sizes(slots=1, kv_tokens=1100)[-1] == 1280
    assert 720 in graph_sizes(slots=720)
    assert graph_sizes("vllm --cudagraph-capture-sizes 3 5") == [3, 5]
    for own in ("--enforce-eager", "--max_cudagraph_capture_size=64", "-cc.mode=0"):
        assert "--cudagraph-capture-sizes" not in launch(f"vllm {own}").command


def test_sglang_has_a_decode_graph_for_its_largest_batch():
    def largest(text):
        command = launch(text, replace(LIMITS, slots=384)).command
        return Flags(command).number("--cuda-graph-max-bs-decode")

    assert largest("sglang") == largest("sglang --cuda-graph-max-bs-prefill 64") == 384
    assert largest("sglang --max-running-requests 500") == 500
    assert largest("sglang --cuda-graph-max-bs-decode=8") == 8
    assert largest("sglang --cuda-graph-max-bs 8") is largest("sglang --cuda-graph-bs 1 2") is None


@pytest.mark.parametrize(
    ("kind", "flag", "by_slots", "by_cores"),
    [
        ("vllm", "--api-server-count", [None, 2, 4, 4], [None, 2, 8]),
        ("sglang", "--tokenizer-worker-num", [None, 2, 6, 8], [None, 4, 8]),
    ],
)
def test_api_processes_follow_the_load_as_far_as_the_cores_allow(
    kind, flag, by_slots, by_cores, monkeypatch
):
    def processes(slots, cores, own=""):
        monkeypatch.setattr(adapter_module, "core_count", lambda: cores)
        command = launch(f"{kind} {own}", replace(LIMITS, slots=slots)).command
        assert command.count(flag) <= 1
        return Flags(command).number(flag)

    assert [processes(slots, 16) for slots in (3, 24, 96, 384)] == by_slots
    assert [processes(384, cores) for cores in (2, 8, 256)] == by_cores
    assert processes(384, 16, f"{flag} 1") == 1
    monkeypatch.setattr(spec_module, "gpus", lambda *_: [])
    assert processes(384, 16) is None


def test_vllm_keeps_its_own_number_of_api_servers_where_ours_would_not_hold(monkeypatch):
    monkeypatch.setattr(adapter_module, "core_count", lambda: 16)
    single = ("python", "-m", "vllm.entrypoints.openai.api_server")
    for started in (launch("vllm -dp 8"), launch("vllm -asc 2"), launch("vllm", command=single)):
        assert "--api-server-count" not in started.command


@pytest.mark.parametrize(
    ("flags", "times"),
    [
        ("", 1),
        ("--tp 2", 2),
        ("--tp-size=4 --pp-size 2", 8),
        ("--tensor-parallel-size 16", 8),  # The model has 8 KV heads.
        ("--tp 8 --dp 4 --enable-dp-attention", 2),
    ],
)
def test_sglang_fills_the_same_kv_memory_on_each_gpu(flags, times):
    started = launch(f"sglang {flags}")
    assert Flags(started.command).number("--max-total-tokens") == times * 16 * GIB // (128 * 1024)
    assert started.settings["KV memory"] == "16,384 MiB"


@pytest.mark.parametrize("text", ["sglang --tp 2", "vllm -tp 2", "ref --tensor-parallel 2"])
def test_weights_that_are_split_leave_room_on_the_first_gpu(text, card):
    card(16)
    shared = share_device([parse_spec(text)], replace(LIMITS, kv_bytes=None))
    assert 4 * GIB < shared.limits.kv_bytes < 6 * GIB


def test_sglang_serves_the_lowest_priority_value_first_like_the_others():
    flag = "--schedule-low-priority-values-first"
    assert flag in launch("sglang --enable-priority-scheduling").command
    assert flag not in launch("sglang").command


@pytest.mark.parametrize(
    ("text", "recorded", "passed"),
    [
        ("ref", "fp8", "fp8"),
        ("vllm", "fp8", "fp8"),
        ("sglang", "fp8", "fp8_e4m3"),
        ("transformers", "bfloat16", None),
        ("ref --kv-cache-dtype auto", "bfloat16", "auto"),
        ("vllm --kv-cache-dtype auto", "fp8", "auto"),
    ],
)
def test_a_checkpoints_kv_format_is_recorded_only_where_it_is_applied(text, recorded, passed):
    adapter = adapter_for(parse_spec(text), LIMITS)
    adapter.model = replace(adapter.model, scheme=replace(named_scheme("fp8"), kv="fp8"))
    command = adapter.launch(Path("weights"), 8000).command
    assert (adapter.precision.kv, Flags(command).value("--kv-cache-dtype")) == (recorded, passed)


@pytest.mark.parametrize(
    ("kind", "flag"), [("vllm", "--max-num-batched-tokens"), ("sglang", "--chunked-prefill-size")]
)
def test_tune_assumes_no_default_prefill_budget(kind, flag):
    choices = {
        each for found in adapter_for(parse_spec(kind), LIMITS).space() for each in found.choices
    }
    assert {(flag, str(tokens)) for tokens in (2048, 4096, 8192, 16384)} <= choices


@pytest.mark.parametrize(
    "text",
    [
        "vllm -sc {}",
        "vllm --spec-method ngram",
        "vllm --spec-model small",
        "vllm --speculative-config.method=ngram",
        "sglang --speculative-algo NGRAM",
        "llamacpp --spec-default",
        "llamacpp -hfd user/model",
        "ref --speculative ngram",
    ],
)
def test_speculation_is_seen_in_every_spelling(text):
    assert adapter_for(parse_spec(text), LIMITS).speculates
    assert not adapter_for(parse_spec(text.split()[0]), LIMITS).speculates


@pytest.mark.parametrize(
    ("log", "limited"),
    [
        ('msg=load request="{Operation:commit Parallel:1 BatchSize:512}"', True),
        ('msg="starting llama-server" cmd="llama-server --model m -c 512 -np 1 --no-webui"', True),
        ('msg="model architecture does not currently support parallel requests"', True),
        ('msg="starting llama-server" cmd="llama-server --model m -np 4"', False),
    ],
)
def test_ollama_serving_one_request_at_a_time_is_found_in_any_versions_log(log, limited):
    adapter = adapter_for(parse_spec("ollama"), replace(LIMITS, slots=4))
    assert any("1 at a time" in note for note in adapter.handicaps(log)) == limited


@pytest.mark.parametrize(
    ("template", "sent"),
    [
        ("{% for m in messages %}{{ m.content }}</s>{% endfor %}", []),
        ("{{ .Prompt }}<|im_end|>", ["{{ .Prompt }}<|xm_end|>"]),
    ],
)
def test_ollama_is_never_sent_a_jinja_template(tmp_path, template, sent):
    bodies = []

    async def post(route, body, timeout_s):
        bodies.append(body)
        return SimpleNamespace(ok=True, json={"template": template})

    (weights := tmp_path / "m.gguf").touch()
    adapter = adapter_for(parse_spec("ollama"), replace(LIMITS, ignore_eos=True))
    asyncio.run(adapter.load(SimpleNamespace(post=post), weights))
    assert [body["template"] for body in bodies if "template" in body] == [*sent, "{{ .Prompt }}"]


@pytest.mark.parametrize("text", ["vllm", "sglang --load-format dummy", "transformers"])
def test_a_models_own_code_is_fetched_only_for_an_engine_that_trusts_it(monkeypatch, text):
    asked = []

    def snapshot(repository, allow_patterns, **options):
        asked.extend(allow_patterns)
        return tiny.folder

    tiny = resolve("synthetic:tiny")
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    limits = replace(LIMITS, model="owner/custom")
    adapter_for(parse_spec(text), limits).weights()
    assert "*.py" not in asked
    adapter_for(parse_spec(f"{text} --trust-remote-code"), limits).weights()
    assert "*.py" in asked


def test_a_card_without_bfloat16_gets_float16_unless_a_dtype_is_named(monkeypatch):
    t4 = Gpu(index=0, name="T4", uuid="", total_bytes=GIB, free_bytes=GIB, capability=(7, 5))
    monkeypatch.setattr(spec_module, "gpus", lambda *_: [t4])
    for kind in ("ref", "vllm", "sglang"):
        assert Flags(launch(kind).command).value("--dtype") == "float16"
    assert launch("vllm", replace(LIMITS, dtype="bfloat16")).settings["dtype"] == "bfloat16"


def test_on_another_makers_accelerator_the_engine_picks_its_dtype_and_memory(monkeypatch):
    for module in (spec_module, memory_budget):
        monkeypatch.setattr(module, "gpus", lambda *_: [])
        monkeypatch.setattr(module, "other_accelerator", lambda: "an AMD GPU")
    limits = Limits(model="synthetic:tiny")
    shared = share_device([parse_spec("vllm"), parse_spec("sglang")], limits)
    assert labels(shared) == [["vllm"], ["sglang"]]
    assert "an AMD GPU" in shared.notes[0] and "the dtype and the KV memory" in shared.notes[0]
    for kind in ("vllm", "sglang", "transformers"):
        flags = Flags(launch(kind, shared.limits).command)
        assert not any(map(flags.has, ("--dtype", "--device", *adapter_of(kind).memory_flags)))
    assert launch("llamacpp", shared.limits).settings["dtype"] == "bfloat16"
    told = Flags(launch("vllm", replace(limits, dtype="float16", kv_bytes=GIB)).command)
    assert (told.value("--dtype"), told.number("--kv-cache-memory-bytes")) == ("float16", GIB)
    assert share_device([parse_spec("ref")], limits).limits.kv_bytes  # It runs on the CPU there.
