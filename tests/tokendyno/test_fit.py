import json

import pytest

from harness.devices.nvidia import Gpu
from harness.fit import cards
from tests.harness.models.configs import MAMBA_HYBRID, SMALL, described
from tokendyno.cli import main


@pytest.fixture
def fit(capsys, monkeypatch):
    monkeypatch.setattr(cards, "gpus", list)

    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main(["fit", *map(str, arguments)])
        printed = capsys.readouterr()
        text = printed.err if ending.value.code else printed.out
        return ending.value.code, json.loads(text) if "--json" in arguments else text

    return run


def test_a_request_takes_whole_blocks(fit):
    lengths = ("--input-len", 500, "--output-len", 1000)
    _, answer = fit("synthetic:mistral-7b", *lengths, "--gpu", "nvidia h100", "--json")
    assert answer["kv_bytes_per_token"] == 2 * 32 * 8 * 128 * 2
    assert answer["kv_bytes_per_request"] == 1504 * 131_072
    (card,) = answer["cards"]
    usable_bytes = 0.9 * 81_559 * 2**20  # What nvidia-smi shows on an "80 GB" H100.
    assert card["requests"] == (usable_bytes - answer["weight_bytes"]) // (1504 * 131_072)
    assert [each["batch"] for each in card["ceilings"]] == [1, 4, 16, 64, 256, card["requests"]]
    speeds = [each["output_tokens_per_s"] for each in card["ceilings"]]
    assert speeds == sorted(speeds)
    assert speeds[0] == pytest.approx(3.35e12 / 14.35e9, rel=0.01)


def test_the_table_says_when_the_weights_do_not_fit(fit):
    code, text = fit("synthetic:mistral-7b", "--dtype", "fp32", "--gpu", "L4", "--gpu", "64GB")
    assert code == 0
    assert "262,144 bytes per token" in text
    assert "the weights do not fit" in text
    assert "without its memory bandwidth" in text


@pytest.mark.parametrize(
    ("name", "bytes_per_s"),
    [
        ("NVIDIA H100 80GB HBM3", 3.35e12),
        ("NVIDIA A100-SXM4-40GB", 1.555e12),
        ("NVIDIA H100 PCIe", None),
    ],
)
def test_this_machines_card_is_the_default(fit, monkeypatch, name, bytes_per_s):
    gpu = Gpu(index=0, name=name, uuid="GPU-1", total_bytes=85 * 10**9, free_bytes=0)
    monkeypatch.setattr(cards, "gpus", lambda: [gpu])
    monkeypatch.setattr(cards, "cached_rates", lambda _: None)
    (found,) = fit("synthetic:mistral-7b", "--json")[1]["cards"]
    assert found["card"]["memory_bytes"] == 85 * 10**9
    assert (found["card"]["rates"] or {}).get("bytes_per_s") == bytes_per_s


def test_a_config_without_every_size_still_gets_its_kv_figures(fit, tmp_path):
    shapes = {"num_hidden_layers": 28, "num_attention_heads": 16, "hidden_size": 3072}
    config = {"architectures": ["GemmaForCausalLM"], "head_dim": 256, **shapes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    answer = fit(tmp_path, "--json")[1]
    assert answer["kv_bytes_per_token"] == 2 * 28 * 16 * 256 * 2
    assert (answer["weight_bytes"], answer["cards"]) == (None, [])
    assert "vocab_size" in fit(tmp_path)[1]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--gpu", "H1000"), "H200"),
        (("--gpu", "3090"), "such as 32GB"),
        (("--dtype", "int3"), "bfloat16"),
        (("--gpu", "0xH100"), "from 1 to"),
        (("--quantization", "int3"), "nvfp4"),
        (("--kv-cache-dtype", "q9"), "fp8"),
        (("--revision", "main"), "plain Hub id"),
        (("--input-len", 0), "--input-len"),
    ],
)
def test_a_mistake_gets_a_message(fit, flags, words):
    code, text = fit("synthetic:tiny", *flags)
    assert code == 2
    assert words in text


def test_a_model_number_is_a_card_and_not_its_memory(fit):
    (card,) = fit("synthetic:qwen3-0.6b", "--gpu", "4090", "--json")[1]["cards"]
    assert "RTX4090" in str(card)


@pytest.mark.parametrize(
    ("card", "memory_bytes"),
    [
        ("80GB", 80 * 10**9),
        ("80 GiB", 80 * 2**30),
        ("A100-SXM4-80GB", 80 * 2**30),
        ("2x24gb", 48 * 10**9),
        ("8 x B200", 8 * 183_359 * 2**20),
    ],
)
def test_cards_have_the_memory_that_their_names_mean(fit, card, memory_bytes):
    (found,) = fit("synthetic:tiny", "--gpu", card, "--json")[1]["cards"]
    assert found["card"]["memory_bytes"] == memory_bytes


def test_more_cards_than_kv_heads_hold_copies_of_the_cache(fit):
    answer = fit("synthetic:qwen3-30b-a3b", "--gpu", "4xH100", "--gpu", "8xH100", "--json")[1]
    four, eight = answer["cards"]
    assert four["requests"] == four["kv_bytes"] // answer["kv_bytes_per_request"]
    assert eight["requests"] == eight["kv_bytes"] // (2 * answer["kv_bytes_per_request"])
    alone = [card["ceilings"][0]["output_tokens_per_s"] for card in (four, eight)]
    assert alone[1] == pytest.approx(2 * alone[0])


def test_narrow_weights_and_kv_take_less_and_run_faster(fit):
    model = ("synthetic:llama-3.1-8b", "--gpu", "H100", "--json")
    wide, narrow = fit(*model)[1], fit(*model, "--quant", "FP8", "--kv-cache-dtype", "fp8_e4m3")[1]
    assert narrow["kv_bytes_per_token"] == 65_536
    assert narrow["weight_bytes"] == pytest.approx(8.03e9 + 2 * 128_256 * 4096, rel=0.001)
    alone = [each["cards"][0]["ceilings"][0]["output_tokens_per_s"] for each in (wide, narrow)]
    assert alone[1] / alone[0] == pytest.approx(15.01 / 8.03, rel=0.01)


def test_a_request_holds_what_grows_and_its_windows_and_its_state(fit, tmp_path):
    types = ["full_attention", "sliding_attention", "sliding_attention", "mamba"]
    described(tmp_path, MAMBA_HYBRID | {"layer_types": types, "sliding_window": 32})
    answer = fit(tmp_path, "--input-len", 100, "--output-len", 60, "--json")[1]
    state_bytes = 2 * (8 * 32 * 16 + 3 * (8 * 32 + 2 * 2 * 16))
    assert answer["kv_bytes_per_token"] == 256
    assert answer["kv_bytes_per_request"] == 160 * 256 + 2 * 32 * 256 + state_bytes


def test_a_cache_that_is_not_understood_gets_a_message_and_no_figure(fit, tmp_path):
    described(tmp_path, SMALL | {"compress_ratios": [4, 128]})
    code, text = fit(tmp_path)
    assert code == 2
    assert "compress_ratios" in text
