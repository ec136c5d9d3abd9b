import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engine_ref.checkpoints import (
    engine_on,
    forced_logits,
    random_tokens,
    reference_logits,
    write_checkpoint,
)


@pytest.mark.parametrize("keeps_embedding", [True, False])
def test_a_stored_head_counts_although_the_config_ties_it(tmp_path, keeps_embedding):
    model = write_checkpoint(tmp_path, "llama", tie_word_embeddings=True)
    path = tmp_path / "model.safetensors"
    stored = {name: each.clone() for name, each in load_file(path).items()}
    stored["lm_head.weight"] = stored["model.embed_tokens.weight"].flip(0)
    if not keeps_embedding:
        del stored["model.embed_tokens.weight"]
    path.unlink()
    save_file(stored, path)
    sequences = random_tokens(1, 12)
    expected = reference_logits(type(model).from_pretrained(tmp_path), sequences, prompt_len=8)
    actual = forced_logits(engine_on(tmp_path), sequences, prompt_len=8, chunk_size=8)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
