"""Describes the cards that `tokendyno fit` knows: this machine's, and well-known ones."""

import re

from msgspec import Struct

from harness.devices.host import GIB, MIB
from harness.devices.nvidia import gpus
from harness.results.fit import Card
from harness.results.telemetry import DeviceRates
from harness.telemetry.rates import cached_rates
from tokendyno_errors import UsageError

LARGEST_MEMORY_GB = 10_000
MOST_CARDS = 1024


class Datasheet(Struct, frozen=True):
    """A card's published figures. Matrix rates are dense TOPS, or 0 if unsupported."""

    memory_mib: int  # As the driver reports it: an "80 GB" H100 has 85.5 GB, or 79.6 GiB.
    terabytes_per_s: float
    half: float
    int8: float
    fp8: float = 0
    fp4: float = 0


# Of the SXM part, where there are several.
DATASHEETS = {
    "T4": Datasheet(15_360, 0.32, 65, 130),
    "A10": Datasheet(23_028, 0.6, 125, 250),
    "L4": Datasheet(23_034, 0.3, 121, 242, 242),
    "RTX4090": Datasheet(24_564, 1.008, 165, 661, 330),
    "RTX5090": Datasheet(32_607, 1.792, 210, 838, 419, 1676),
    "L40S": Datasheet(46_068, 0.864, 362, 733, 733),
    "A100-40GB": Datasheet(40_960, 1.555, 312, 624),
    "A100": Datasheet(81_920, 2.039, 312, 624),
    "H100": Datasheet(81_559, 3.35, 989, 1979, 1979),
    "RTXPRO6000": Datasheet(97_887, 1.792, 504, 1008, 1008, 2015),
    "H200": Datasheet(143_771, 4.8, 989, 1979, 1979),
    "B200": Datasheet(183_359, 7.7, 2250, 4500, 4500, 9000),
    "GB200": Datasheet(189_471, 8.0, 2500, 5000, 5000, 10_000),
    "B300": Datasheet(275_040, 7.7, 2250, 0, 4500, 14_000),
    "MI300X": Datasheet(196_592, 5.3, 1307, 2615, 2615),
}
VARIANTS = {"PCIE", "NVL", "LAPTOP", "MAX", "SERVER", "MIG"}  # The same name, with other rates.
DEFAULT_CARDS = ("L4", "L40S", "A100", "H100", "H200", "B200")


def choose_cards(names: list[str], dtype: str) -> list[Card]:
    if not names and (local := _local_card(dtype)):
        return [local]
    return [named_card(name, dtype) for name in names or DEFAULT_CARDS]


def named_card(text: str, dtype: str) -> Card:
    """Parse a card's name or an amount of memory, with an optional count such as "2x"."""
    wanted = re.sub(r"NVIDIA|GEFORCE|AMD|[ _]", "", text.upper()).replace("×", "X")
    several = re.fullmatch(r"(\d{1,9})[X*](.+)", wanted)
    count, kind = (int(several[1]), several[2]) if several else (1, wanted)
    if not 1 <= count <= MOST_CARDS:
        raise UsageError(f"{text!r} is {count:,} cards. Give from 1 to {MOST_CARDS:,}.")
    kind = re.sub(r"(?<=[AH]100)-?80GB", "", re.sub(r"-?SXM[2-6]?", "", kind))
    kind = f"RTX{kind}" if f"RTX{kind}" in DATASHEETS else kind
    prefix = f"{count}x" if count > 1 else ""
    if kind in DATASHEETS:
        memory_bytes = count * DATASHEETS[kind].memory_mib * MIB
        rates = _rates(kind, dtype, count)
        return Card(name=prefix + kind, count=count, memory_bytes=memory_bytes, rates=rates)
    size = re.fullmatch(r"(\d+(?:\.\d+)?)(GB?|GIB)?", kind)
    is_model_number = re.fullmatch(r"\d\d[5-9]0", kind)  # Such as 3090.
    if size and not is_model_number and 0 < float(size[1]) <= LARGEST_MEMORY_GB:
        unit, scale = ("GiB", GIB) if size[2] == "GIB" else ("GB", 10**9)
        memory_bytes = count * int(float(size[1]) * scale)
        return Card(name=f"{prefix}{size[1]} {unit}", count=count, memory_bytes=memory_bytes)
    raise UsageError(
        f"There is no card {text!r}. Give one of {', '.join(DATASHEETS)}, or its memory, such as "
        f"32GB or 24GiB, up to {LARGEST_MEMORY_GB:,} GB. For several cards, add a count: 2xH100."
    )


def _local_card(dtype: str) -> Card | None:
    """Return this machine's GPU, with its measured rates or else those of its datasheet."""
    gpu = next(iter(gpus()), None)
    if gpu is None or gpu.total_bytes is None:
        return None
    measured = cached_rates(dtype)
    measured = measured if measured and measured.is_gpu else None
    words = set(re.split(r"[ -]", re.sub(r"(RTX|PRO) ", r"\1", gpu.name.upper())))
    same = [kind for kind in DATASHEETS if set(kind.split("-")) <= words and not words & VARIANTS]
    rates = measured or next((_rates(kind, dtype, 1) for kind in same), None)
    return Card(name=gpu.name, memory_bytes=gpu.total_bytes, rates=rates, measured=bool(measured))


def _rates(kind: str, dtype: str, count: int) -> DeviceRates:
    sheet, scale = DATASHEETS[kind], count * 1e12
    narrow = {"int8": sheet.int8, "fp8": sheet.fp8, "fp4": sheet.fp4}
    return DeviceRates(
        device=kind,
        is_gpu=True,
        bytes_per_s=sheet.terabytes_per_s * scale,
        flops_per_s=sheet.half * scale / (2 if dtype == "float32" else 1),  # As TF32.
        narrow_flops_per_s={arithmetic: rate * scale for arithmetic, rate in narrow.items()},
    )
