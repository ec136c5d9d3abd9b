"""Pictures, natural text and inputs to embed."""

import base64
import io

import pytest
from PIL import Image

from tests.workloads.samples import load, save
from tokendyno_errors import WorkloadError
from workloads.generate.corpus import TASKS, text_ending_with
from workloads.generate.prompts import Prompts
from workloads.generate.vocabulary import load_tokenizer


def pictures(workload, nonce):
    prompts = Prompts(None, nonce)
    messages = [prompts.messages(each, at)[0] for at, each in enumerate(workload.requests)]
    return [[part["image_url"]["url"] for part in each["content"][:-1]] for each in messages]


def test_pictures_have_the_stated_sizes_and_counts_and_never_repeat():
    workload = load("images", 6, images="1-3", image_size="64x48,33")
    sent = pictures(workload, "one")
    assert sorted(map(len, sent)) == [1, 1, 2, 2, 3, 3]
    urls = [url for each in sent for url in each]
    files = [io.BytesIO(base64.b64decode(url.partition(",")[2])) for url in urls]
    assert {Image.open(file).size for file in files} == {(64, 48), (33, 33)}
    assert len({*urls, *(url for each in pictures(workload, "two") for url in each)}) == 24
    assert pictures(workload, "one") == sent


def test_natural_prompts_are_real_text_of_nearly_their_length(smollm2):
    workload = load("natural", 40, tokenizer=smollm2, input_len=200)
    assert len({request.text for request in workload.requests}) == 40
    for index, request in enumerate(workload.requests):
        assert request.text.removesuffix(TASKS[request.request_class]) in text_ending_with(index)
        assert (
            160 < len(load_tokenizer(smollm2).encode(request.text)) == request.input_tokens <= 200
        )


def test_each_input_to_embed_has_its_own_length_words_and_context():
    workload = load("fixed", 3, input_len="10-20", batch_size=4, context=20)
    assert [len(request.inputs) for request in workload.requests] == [4, 4, 4]
    assert (workload.input_tokens, workload.output_tokens) == (180, 0)
    prompts = Prompts(None, "nonce")
    texts = [text for at, each in enumerate(workload.requests) for text in prompts.inputs(each, at)]
    lengths = [length for request in workload.requests for length in request.inputs]
    assert [len(text.split()) for text in texts] == lengths and len(set(texts)) == 12


def test_a_file_of_prompts_is_embedded_in_batches(tmp_path):
    workload = load(save(tmp_path, "one\ntwo\nthree\n", "texts.txt"), batch_size=2)
    inputs = [request.body.fields()["input"] for request in workload.requests]
    assert inputs == [["one", "two"], ["three"]] and workload.embeds


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("images", {"image_size": "huge"}, "not an image size"),
        ("images", {"image_size": "5000x10"}, "at most 4,096 pixels"),
        ("images", {"images": 0}, "from 1 to 64"),
        ("natural", {"input_len": 50_000}, "give a file of your own"),
        ("fixed", {"batch_size": 2, "output_len": 8}, "leave out output_len"),
    ],
)
def test_a_mistake_is_named(name, settings, message):
    with pytest.raises(WorkloadError, match=message):
        load(name, 1, **settings)
