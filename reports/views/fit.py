"""The view of `fit`: a model's memory needs, and its estimated top speed on each GPU."""

from harness.devices.host import binary_size
from harness.results.fit import BATCHES, USABLE_SHARE, CardFit, Fit
from reports.document import Block, Document, Note, Paragraph, Table, Tone, note_list
from reports.numbers import MISSING, number, size, whole


def fit_document(fit: Fit) -> Document:
    blocks: list[Block] = [Paragraph(text) for text in (_weights(fit), _cache(fit)) if text]
    if fit.cards:
        columns = ["card", "memory", "left for KV cache", "requests that fit"]
        caption = f"The weights and KV cache may use {USABLE_SHARE:.0%} of the memory."
        blocks.append(Table(columns, [_room(each) for each in fit.cards], caption=caption))
        blocks += _ceilings([each for each in fit.cards if each.ceilings])
    notes = [Note(note, tone=Tone.WARN) for note in fit.notes]
    if any(each.card.rates is None for each in fit.cards):
        text = "The top speed of a card cannot be estimated without its memory bandwidth."
        notes.append(Note(text, "Run `tokendyno bench` on that card to measure it."))
    lengths = f"{whole(fit.input_tokens)} in / {whole(fit.output_tokens)} out"
    details = [str(fit.precision), lengths]
    details += [f"context {whole(fit.context)}"] if fit.context else []
    details += [f"revision {fit.revision[:12]}"] if fit.revision else []
    return Document(fit.model, [*blocks, *note_list(notes)], " · ".join(details))


def _weights(fit: Fit) -> str:
    sentences = []
    if fit.parameters and fit.active_parameters:
        sentences.append(f"The model has {_count(fit.parameters)} parameters.")
        if fit.active_parameters < fit.parameters:
            sentences.append(f"Each token uses {_count(fit.active_parameters)} of them.")
    if fit.weight_bytes:
        source = "read from its files" if fit.exact_weights else "calculated from its config"
        sentences.append(f"The weights take {_both_units(fit.weight_bytes)}, {source}.")
    return " ".join(sentences)


def _cache(fit: Fit) -> str:
    parts = {
        "for sliding windows": fit.window_bytes_per_request,
        "of recurrent state": fit.state_bytes_per_request,
    }
    bounded = " and ".join(f"{binary_size(part)} {use}" for use, part in parts.items() if part)
    return (
        f"The KV cache takes {whole(fit.kv_bytes_per_token)} bytes per token. In blocks of "
        f"{fit.block_tokens} tokens, a request takes {_both_units(fit.kv_bytes_per_request)}"
        + (f", including {bounded}." if bounded else ".")
    )


def _count(parameters: int) -> str:
    scale, word = (1e9, "billion") if parameters >= 1e9 else (1e6, "million")
    return f"{number(parameters / scale)} {word}"


def _both_units(size_bytes: int) -> str:
    return f"{binary_size(size_bytes)} ({size(size_bytes)})"


def _room(fit: CardFit) -> list[str]:
    left = binary_size(fit.kv_bytes) if fit.kv_bytes else "the weights do not fit"
    return [fit.card.name, _both_units(fit.card.memory_bytes), left, whole(fit.requests)]


def _ceilings(cards: list[CardFit]) -> list[Block]:
    if not cards:
        return []
    speeds = [{each.batch: each.output_tokens_per_s for each in fit.ceilings} for fit in cards]
    # A card's own largest batch is in the last row, so that it adds no row for the others.
    batches = [batch for batch in BATCHES if any(batch in speed for speed in speeds)]
    rows = [[whole(batch), *(number(speed.get(batch)) for speed in speeds)] for batch in batches]
    if any(max(speed) not in BATCHES for speed in speeds):
        rows.append(["largest that fits", *(_largest(fit) for fit in cards)])
    source = "measured" if all(fit.card.measured for fit in cards) else "advertised"
    return [
        Paragraph("The ceiling (the highest possible speed), in output tokens per second:"),
        Table(
            ["batch size", *(fit.card.name for fit in cards)],
            rows,
            caption=f"Estimated from each card's {source} memory bandwidth and FLOP/s.",
        ),
    ]


def _largest(fit: CardFit) -> str:
    last = fit.ceilings[-1]
    return number(last.output_tokens_per_s) if last.batch == fit.requests else MISSING
