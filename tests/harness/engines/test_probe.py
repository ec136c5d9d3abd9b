from types import SimpleNamespace

from tokenizers import Tokenizer, models

from harness.engines.probe import end_token_ids
from harness.load.target import Target
from harness.models.resolve import Model


def test_every_special_token_at_which_llamacpp_ends_counts_as_an_end_token(tmp_path):
    ends = ["</s>", "<|im_end|>", "<|return|>", "<|call|>", "<end_of_utterance>", "<reponame>"]
    tokenizer, path = Tokenizer(models.BPE()), tmp_path / "tokenizer.json"
    tokenizer.add_special_tokens(["<s>", "<|im_start|>", *ends])
    tokenizer.save(str(path))
    engine = SimpleNamespace(model=Model(name="m", folder=tmp_path))
    found = end_token_ids(engine, Target(url="", model="m", tokenizer=path))
    assert set(map(tokenizer.id_to_token, found)) == set(ends)
