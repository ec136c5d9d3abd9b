"""The view of `fit`: a model's memory needs, and its estimated top speed on each GPU."""

from harness.devices.host import binary_size
from harness.results.fit import BATCHES, USABLE_SHARE, CardFit, Fit
from reports.document import Block, Document, Note, Notes, Paragraph, Table, Tone
from reports.numbers import MISSING, number, size, whole


def fit_document(fit: Fit) -> Document:
    blocks: list[Block] = [Paragraph(text) for text in (_weights(fit), _cache(fit)) if text]
    if fit.cards:
        columns = ["card", "memory", "left for KV", "requests that fit"]
        caption = f"Weights and KV cache share {USABLE_SHARE:.0%} of the memory."
        blocks.append(Table(columns, [_room(each) for each in fit.cards], caption=caption))
        blocks += _ceilings([each for each in fit.cards if each.ceilings])
    notes = [Note(note, tone=Tone.WARN) for note in fit.notes]
    if any(each.card.rates is None for each in fit.cards):
        notes.append(
            Note(
                "There is no ceiling for a card whose bandwidth is unknown.",
                "A run of `tokendyno bench` on it measures that.",
            )
        )
    lengths = f"{whole(fit.input_tokens)} in / {whole(fit.output_tokens)} out"
    details = [str(fit.precision), lengths]
    details += [f"context {whole(fit.context)}"] if fit.context else []
    details += [f"revision {fit.revision[:12]}"] if fit.revision else []
    return Document(fit.model, [*blocks, *([Notes(notes)] if notes else [])], " · ".join(details))


def _weights(fit: Fit) -> str:
    sentences = []
    if fit.parameters and fit.active_parameters:
        active = f", of which a token uses {_count(fit.active_parameters)}"
        is_sparse = fit.active_parameters < fit.parameters
        sentences.append(f"It has {_count(fit.parameters)} parameters{active * is_sparse}.")
    if fit.weight_bytes:
        source = "the headers of its files" if fit.exact_weights else "its shapes"
        sentences.append(f"By {source}, the weights take {_both_units(fit.weight_bytes)}.")
    return " ".join(sentences)


def _cache(fit: Fit) -> str:
    parts = {
        "for sliding windows": fit.window_bytes_per_request,
        "of recurrent state": fit.state_bytes_per_request,
    }
    bounded = " and ".join(f"{binary_size(part)} {use}" for use, part in parts.items() if part)
    return (
        f"The KV cache takes {whole(fit.kv_bytes_per_token)} bytes a token. In blocks of "
        f"{fit.block_tokens} tokens, a request takes {_both_units(fit.kv_bytes_per_request)}"
        + (f", with {bounded}." if bounded else ".")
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
        rows.append(["all that fit", *(_largest(fit) for fit in cards)])
    source = "measured on it" if all(fit.card.measured for fit in cards) else "that its maker gives"
    return [
        Paragraph("The ceiling, in output tokens a second:"),
        Table(
            ["batch", *(fit.card.name for fit in cards)],
            rows,
            caption=f"An estimate, from the bandwidth and matrix rate {source}.",
        ),
    ]


def _largest(fit: CardFit) -> str:
    last = fit.ceilings[-1]
    return number(last.output_tokens_per_s) if last.batch == fit.requests else MISSING
