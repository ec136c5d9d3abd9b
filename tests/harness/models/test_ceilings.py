import numpy as np
import pytest
from msgspec.structs import replace

from harness.models.ceilings import Lengths, ceiling, work_of
from harness.models.loaded import as_loaded
from harness.models.resolve import resolve
from harness.models.synthetic import SHAPES
from harness.precision import Precision
from harness.results.telemetry import DeviceRates, GpuUse, ServerUse, Telemetry
from harness.run.cells import Circumstances, assess
from tests.harness.metrics.made_records import records_of, request
from tests.harness.models.configs import MAMBA_HYBRID, described
from tests.harness.run.test_cells import BLANK

H200 = DeviceRates(device="H200", is_gpu=True, bytes_per_s=4.25e12, flops_per_s=700e12)
# At these rates, seconds are bytes and operations.
UNIT = DeviceRates(device="unit", is_gpu=True, bytes_per_s=1, flops_per_s=1)
ONE_GPU = Telemetry(gpu=GpuUse(count=1))
BF16, FP8 = Precision.of("bfloat16"), Precision.of("bfloat16", "fp8", "fp8")
# Mistral 7B has 7,241,732,096 parameters, of which a step does not read the embedding's.
TABLE = 32_000 * 4096
MISTRAL_STEP_BYTES = 2 * (7_241_732_096 - TABLE)


@pytest.fixture
def mistral_with(tmp_path):
    def load(precision=BF16, **changes):
        return as_loaded(described(tmp_path, SHAPES["mistral-7b"] | changes), precision)

    return load


@pytest.fixture
def mistral(mistral_with):
    return mistral_with()


def work(model, prompt, output, count=1, batch=1, cached=0, choices=1, rates=UNIT):
    values = {"prompt": prompt, "cached": cached, "output": output, "choices": choices}
    lengths = Lengths(**{name: np.full(count, float(value)) for name, value in values.items()})
    return work_of(model, rates, lengths, batch, 0)


def test_one_stream_reads_the_weights_and_its_growing_cache_for_each_token(mistral):
    kv_bytes = 131_072 * sum(range(129, 128 + 256))
    assert work(mistral, 128, 256).read_s == 255 * MISTRAL_STEP_BYTES + kv_bytes


def test_a_batch_shares_the_weights_and_not_the_cache(mistral):
    alone, together = work(mistral, 128, 256, 64), work(mistral, 128, 256, 64, batch=64)
    assert alone.read_s - together.read_s == 63 * 255 * MISTRAL_STEP_BYTES


def test_prefill_costs_what_torch_counts_less_the_masked_half_of_attention():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from torch.utils.flop_counter import FlopCounterMode

    model = resolve("synthetic:tiny", weights=False)
    config, tokens = model.config, 64
    settings = transformers.AutoConfig.from_pretrained(model.folder, attn_implementation="eager")
    network = transformers.AutoModelForCausalLM.from_config(settings)
    with FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, tokens, dtype=torch.long), logits_to_keep=1)
    masked = (
        4
        * config.num_attention_heads
        * config.head_dim
        * config.num_hidden_layers
        * tokens
        * (tokens - 1)
        / 2
    )
    expected = counter.get_total_flops() - masked
    assert work(as_loaded(model, BF16), tokens, 1).prefill_s == pytest.approx(expected, rel=0.005)


def test_cached_prompt_tokens_cost_no_products(mistral):
    cold, warm = work(mistral, 1000, 1), work(mistral, 1000, 1, cached=900)
    assert warm.prefill_s / cold.prefill_s == pytest.approx(0.1, rel=0.05)


def test_a_sliding_window_bounds_what_a_step_reads(mistral_with):
    windowed = mistral_with(sliding_window=100)
    assert work(windowed, 5000, 11).read_s == 10 * (MISTRAL_STEP_BYTES + 100 * 131_072)


def test_choices_of_one_request_read_its_prompt_once(mistral):
    forked = work(mistral, 1000, 11, batch=4, choices=4)
    apart = work(mistral, 1000, 11, count=4, batch=4)
    assert apart.read_s - forked.read_s == 3 * 10 * 1000 * 131_072


def test_a_cell_is_a_share_of_its_ceiling(mistral):
    records = records_of([request(0, ttft_ms=5, gaps_ms=[5] * 255, input_tokens=128)])
    found = ceiling(mistral, records, H200, ONE_GPU)
    assert found.output_tokens_per_s == pytest.approx(4.25e12 / MISTRAL_STEP_BYTES, rel=0.01)
    assert found.share == pytest.approx(200 / found.output_tokens_per_s)
    assert found.bandwidth_utilisation == pytest.approx(0.67, abs=0.01)
    assert found.cache_read_share == pytest.approx(256 * 131_072 / MISTRAL_STEP_BYTES, rel=0.01)
    two = ceiling(mistral, records, H200, Telemetry(gpu=GpuUse(count=2)))
    assert two.share == pytest.approx(found.share / 2)


def test_the_batch_is_the_most_that_was_ever_in_flight(mistral):
    def tokens_per_s(starts_ms):
        records = records_of([request(start, gaps_ms=[10] * 99) for start in starts_ms])
        return ceiling(mistral, records, H200, ONE_GPU).output_tokens_per_s

    assert tokens_per_s([0, 1040]) == pytest.approx(tokens_per_s([0]))
    assert tokens_per_s([0, 500]) == pytest.approx(2 * tokens_per_s([0]), rel=0.02)


def test_experts_count_as_the_engine_reports_them(mistral_with):
    mixtral = mistral_with(num_local_experts=8, num_experts_per_tok=2)
    records = records_of([request(0, gaps_ms=[10] * 999)] * 4)

    def tokens_per_s(touched):
        counted = ServerUse(counters={"experts_touched_sum": 100 * touched, "moe_layers_sum": 100})
        return ceiling(mixtral, records, H200, replace(ONE_GPU, server=counted)).output_tokens_per_s

    # Mixtral 8x7B has 46.7 billion parameters, and 12.9 billion with two experts a layer.
    expected = (12.9 + (46.7 - 12.9) * 4 / 6) / 12.9
    assert tokens_per_s(2) / tokens_per_s(6) == pytest.approx(expected, rel=0.02)


def test_unreported_experts_are_known_only_for_a_step_of_one_token(mistral_with):
    mixtral = mistral_with(num_local_experts=8, num_experts_per_tok=2)
    stream = request(0, gaps_ms=[10] * 999)
    alone = ceiling(mixtral, records_of([stream]), H200, ONE_GPU)
    assert alone.output_tokens_per_s == pytest.approx(4.25e12 / (2 * 12.9e9), rel=0.02)
    assert ceiling(mixtral, records_of([stream] * 4), H200, ONE_GPU) is None
    assert ceiling(mixtral, records_of([stream]), H200, ONE_GPU, tokens_per_step=2.5) is None


@pytest.mark.parametrize(("tokens_per_step", "share"), [(2.5, 0.67), (None, None)])
def test_a_cell_that_speculates_reads_the_weights_once_for_each_step(
    mistral, tokens_per_step, share
):
    """Its 500 tokens a second are more than plain decoding could reach."""
    drafts = {"drafted_tokens": 300, "accepted_tokens": 150} if tokens_per_step else {}
    records = records_of([request(0, ttft_ms=5, gaps_ms=[2] * 249, input_tokens=128, **drafts)])
    known = Circumstances(model=mistral, device_rates=H200, speculates=True)
    cell = assess(BLANK, records, None, known).cell
    assert cell.tokens_per_step == tokens_per_step
    assert (cell.ceiling and round(cell.ceiling.share, 2)) == share


def test_there_is_none_for_unknown_tokens_or_another_device(mistral):
    unknown = records_of([request(0, output_tokens=-1)])
    assert ceiling(mistral, unknown, H200, ONE_GPU) is None
    assert ceiling(mistral, records_of([request(0)]), H200, Telemetry()) is None


def test_fp8_halves_the_layers_and_the_cache_and_leaves_the_head(mistral_with):
    kv_bytes = 65_536 * sum(range(129, 128 + 11))
    step_bytes = MISTRAL_STEP_BYTES / 2 + TABLE
    found = work(mistral_with(FP8), 128, 11).read_s
    assert found == pytest.approx(10 * step_bytes + kv_bytes, rel=1e-4)


@pytest.mark.parametrize(
    ("precision", "known", "speedup", "is_estimated"),
    [
        (FP8, {"fp8": 1.8 * 700e12}, 1.8, False),
        (FP8, {}, 2, True),
        (FP8, {"fp8": 0}, 1, False),
        (Precision.of("bfloat16", "awq"), {}, 1, False),
        (Precision.of("bfloat16", "q8_0"), {"fp8": 0}, 2, True),
    ],
)
def test_prefill_runs_at_the_rate_of_its_arithmetic(
    mistral_with, precision, known, speedup, is_estimated
):
    rates, narrow = replace(H200, narrow_flops_per_s=known), mistral_with(precision)
    wide_s, narrow_s = (work(m, 2000, 1, rates=rates).prefill_s for m in (mistral_with(), narrow))
    assert wide_s / narrow_s == pytest.approx(speedup, rel=0.04)
    note = ceiling(narrow, records_of([request(0)]), rates, ONE_GPU).note
    assert ("is estimated" in (note or "")) == is_estimated


def test_each_request_reads_its_recurrent_state_in_every_step(tmp_path):
    model = as_loaded(described(tmp_path, MAMBA_HYBRID), BF16)
    stateless = replace(model, architecture=replace(model.architecture, states=()))
    extra = work(model, 8, 11, 4, batch=4).read_s - work(stateless, 8, 11, 4, batch=4).read_s
    assert extra == 4 * 10 * model.architecture.state_bytes("bfloat16") > 0
