import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.models.resolve import resolve
from harness.models.staging import make_once
from harness.models.synthetic import FIRST_WORD_ID, SHAPES, write_checkpoint
from tokendyno_errors import CheckpointError

# As their makers' checkpoints count them.
PARAMETERS = {
    "qwen3-0.6b": 596_049_920,
    "qwen3-8b": 8_190_735_360,
    "qwen3-30b-a3b": 30_532_122_624,
    "mistral-7b": 7_241_732_096,
    "llama-3.1-8b": 8_030_261_248,
    "openllama-7b": 6_738_415_616,
}


def logits(folder, dtype=torch.float32):
    ids = torch.randint(0, 4096, (2, 64), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)(ids).logits.float(), ids


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_shape_has_as_many_parameters_as_the_real_model(name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[name]))
    assert resolve(str(tmp_path)).architecture.parameters == PARAMETERS[name]


@pytest.mark.parametrize("name", ["tiny", "tiny-moe"])
def test_transformers_loads_every_weight_and_the_model_says_only_words(name):
    folder = resolve(f"synthetic:{name}").folder
    _, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    probabilities = logits(folder)[0].softmax(-1)
    assert probabilities[..., :FIRST_WORD_ID].sum(-1).max() < 1e-7
    assert 0.02 < probabilities.max(-1).values.median() < 0.5


def test_a_deep_tied_model_neither_echoes_its_input_nor_amplifies_rounding(tmp_path):
    narrow = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 256, "vocab_size": 4096}
    write_checkpoint(SHAPES["qwen3-0.6b"] | narrow, tmp_path / "model")
    (exact, ids), (rounded, _) = (
        logits(tmp_path / "model", t) for t in (torch.float32, torch.bfloat16)
    )
    assert (exact.argmax(-1) == ids).float().mean() < 0.05
    regret = exact.max(-1).values - exact.gather(-1, rounded.argmax(-1, keepdim=True))[..., 0]
    assert regret[ids >= FIRST_WORD_ID].max() < 0.4


def test_the_tokenizer_round_trips_words_and_any_text_and_has_a_chat_template():
    tokenizer = AutoTokenizer.from_pretrained(resolve("synthetic:tiny").folder)
    words = list(range(FIRST_WORD_ID, 4096))
    assert len(tokenizer) == 4096 and tokenizer.encode(tokenizer.decode(words)) == words
    assert tokenizer.decode(tokenizer.encode("Naïve 🦙\n")) == "Naïve 🦙\n"
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False)
    assert chat == "<|im_start|>user\nhi<|im_end|>\n"


def test_the_same_name_gives_the_same_bytes(tmp_path):
    write_checkpoint(SHAPES["tiny"], tmp_path / "again")
    for file in resolve("synthetic:tiny").folder.iterdir():
        assert file.read_bytes() == (tmp_path / "again" / file.name).read_bytes()


def test_a_large_shape_is_described_without_weights_and_refused_without_room(monkeypatch):
    model = resolve("synthetic:openllama-7b", weights=False)
    assert model.config.num_key_value_heads == 32 and not list(model.folder.glob("*.safetensors"))
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=10**9))
    with pytest.raises(CheckpointError, match=r"13\.5 GB.*1\.0 GB free"):
        model.fetched()


def test_a_cached_file_is_written_once_and_whole(tmp_path):
    def fail(path):
        path.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        make_once(tmp_path / "file", fail)
    writes = []

    def write(path):
        writes.append(path.write_text("whole"))

    with ThreadPoolExecutor(4) as pool:
        paths = list(pool.map(make_once, [tmp_path / "file"] * 4, [write] * 4))
    assert len(writes) == 1 and {path.read_text() for path in paths} == {"whole"}
