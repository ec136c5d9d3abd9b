"""Generates images: how many each request has, their sizes, and their bytes."""

import base64
import io
import random
import re
from collections.abc import Sequence

from msgspec.structs import replace

from tokendyno_errors import WorkloadError
from workloads.generate.lengths import parse_lengths
from workloads.request import Request

Size = tuple[int, int]

MAX_IMAGES = 64
MAX_SIDE = 4096
PATCH_PIXELS = 16  # A random colour for each patch, blended: it compresses about as a photo does.
JPEG_QUALITY = 85
_COUNTS = re.compile(r"[1-9]\d?(-\d\d?)?")
_SIZE = re.compile(r"(\d{1,9})(?:\s*[x×*]\s*(\d{1,9}))?")


def parse_sizes(text: int | str) -> list[Size]:
    """Read `512`, `640x480` or `640x480,1920x1080`."""
    sizes = []
    for part in str(text).lower().split(","):
        match = _SIZE.fullmatch(part.strip())
        size = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        if not 1 <= min(size) <= max(size) <= MAX_SIDE:
            raise WorkloadError(
                f"{part!r} is not an image size. Write it as 640x480, with sides of at most "
                f"{MAX_SIDE:,} pixels."
            )
        sizes.append(size)
    return sizes


def with_images(
    requests: Sequence[Request], counts: int | str, sizes: int | str, seed: int
) -> list[Request]:
    """Give each request its images. Counts are stratified like lengths, and sizes rotate."""
    if any(request.body for request in requests):
        raise WorkloadError("A logged body has its own pictures. Leave out images and image_size.")
    if not _COUNTS.fullmatch(str(counts)) or parse_lengths(counts).max > MAX_IMAGES:
        raise WorkloadError(f"Write images as 2 or as 1-4, from 1 to {MAX_IMAGES}, not {counts}.")
    drawn, choices = parse_lengths(counts).strata(len(requests)), parse_sizes(sizes)
    random.Random(seed).shuffle(drawn)
    return [
        replace(request, images=tuple(choices[(index + n) % len(choices)] for n in range(count)))
        for index, (request, count) in enumerate(zip(requests, drawn, strict=True))
    ]


def picture_url(size: Size, key: str) -> str:
    """Generate a JPEG as a data URL. Images with different keys share no patch."""
    from PIL import Image

    grid = (size[0] // PATCH_PIXELS + 1, size[1] // PATCH_PIXELS + 1)
    colours = random.Random(key).randbytes(3 * grid[0] * grid[1])
    picture = Image.frombytes("RGB", grid, colours).resize(size, Image.Resampling.BILINEAR)
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=JPEG_QUALITY)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
