"""Where weights come from: safetensors files, or a random generator on the device."""

import json
import zlib
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from engine_ref.errors import ConfigError, ModelError
from engine_ref.kernels import fp8

Part = tuple[slice, ...]
WIDE = ("F64", "F32", "F16", "BF16")


class Checkpoint(Protocol):
    has_fp8: bool

    def read(self, name: str, shape: tuple[int, ...], part: Part = ()) -> Tensor:
        """One part of the tensor of this name and whole shape, on the device, in its dtype."""

    def read_matrix(self, layer: str, shape: tuple[int, int], part: Part) -> Tensor | fp8.Scaled:
        """The same for a linear layer's weight, which may be stored in FP8."""

    def holds(self, name: str) -> bool:
        """Tell whether a tensor of this name is stored."""


class SafetensorsCheckpoint:
    def __init__(
        self,
        folder: Path,
        device: torch.device,
        dtype: torch.dtype,
        fp8_block: tuple[int, int] | None = None,
    ) -> None:
        self._folder, self._device, self._dtype = folder, device, dtype
        self._fp8_block = fp8_block
        self._files: dict[str, Any] = {}
        for path in _weight_files(folder):
            try:
                file: Any = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise ModelError(f"Cannot read {path}: {error}. Download it again.") from None
            self._files |= dict.fromkeys(file.keys(), file)
        self.has_fp8 = any(".weight_scale" in name for name in self._files)

    def read(self, name: str, shape: tuple[int, ...], part: Part = ()) -> Tensor:
        stored = self._find(name, shape)
        if stored.get_dtype() not in WIDE:
            raise ModelError(
                f"{name} is stored as {stored.get_dtype()}. The reference engine reads 16- and "
                "32-bit floats, and F8_E4M3 for the weights of linear layers."
            )
        tensor: Tensor = stored[part or slice(None)]
        return tensor.to(self._device, self._dtype, copy=True).contiguous()

    def read_matrix(self, layer: str, shape: tuple[int, int], part: Part) -> Tensor | fp8.Scaled:
        stored = self._find(f"{layer}.weight", shape)
        if stored.get_dtype() != "F8_E4M3":
            return self.read(f"{layer}.weight", shape, part)
        values = stored[part].to(self._device, copy=True).contiguous()
        scales = self._scales(layer, shape, part).to(self._device, copy=True).contiguous()
        return fp8.Scaled(values, scales, self._dtype)

    def holds(self, name: str) -> bool:
        return name in self._files

    def fingerprint(self) -> str:
        """Hash each tensor's first row. That tells fine-tunes apart, and reads few bytes."""
        checksum = 0
        for name, file in sorted(self._files.items()):
            stored = file.get_slice(name)
            row = stored[:1] if stored.get_shape() else file.get_tensor(name)
            checksum = zlib.crc32(row.flatten().view(torch.uint8).numpy(), checksum)
        return f"{checksum:08x}"

    def _scales(self, layer: str, shape: tuple[int, int], part: Part) -> Tensor:
        """A row of them for each row of weights, whether stored by tensor, channel or block."""
        name = f"{layer}.weight_scale"
        if f"{name}_inv" in self._files:  # It multiplies as well, in spite of its name.
            name += "_inv"
        scales = _as_factors(name, self._file(name).get_tensor(name))
        (height, width), (rows, columns) = shape, part
        block_height, block_width = self._fp8_block or shape
        if tuple(scales.shape) == (-(-height // block_height), -(-width // block_width)):
            scales = scales.repeat_interleave(block_height, 0)[:height]
        elif scales.numel() in (1, height):
            scales = scales.reshape(-1, 1).expand(height, 1)
        else:
            raise ModelError(
                f"{name} has the shape {list(scales.shape)}, which fits neither the weights' "
                f"{list(shape)} nor the blocks that config.json states."
            )
        if scales.shape[1] == 1:
            return scales[rows]
        start, stop, _ = columns.indices(width)
        if start % block_width or (stop % block_width and stop < width):
            raise ConfigError(
                f"--tensor-parallel would split {layer} inside its FP8 blocks of {block_width}."
            )
        return scales[rows, start // block_width : -(-stop // block_width)]

    def _find(self, name: str, shape: tuple[int, ...]) -> Any:
        stored = self._file(name).get_slice(name)
        if tuple(stored.get_shape()) != shape:
            raise ModelError(
                f"{name} has the shape {stored.get_shape()}, and config.json implies {list(shape)}."
            )
        return stored

    def _file(self, name: str) -> Any:
        if name not in self._files:
            raise ModelError(f"The checkpoint in {self._folder} lacks {name}.")
        return self._files[name]


class RandomCheckpoint:
    """Seeded by name, so that every rank draws the same model."""

    has_fp8 = False

    def __init__(self, seed: int, device: torch.device, dtype: torch.dtype) -> None:
        self._seed, self._device, self._dtype = seed, device, dtype
        self._generator = torch.Generator(device)

    def read(self, name: str, shape: tuple[int, ...], part: Part = ()) -> Tensor:
        tensor = torch.empty(shape, device=self._device, dtype=self._dtype)
        if name.endswith("norm.weight"):
            return tensor.fill_(1)
        # Large embeddings keep tokens distinct through the layers, so MoE routing stays varied.
        deviation = 1.0 if "embed_tokens" in name else 0.5 * shape[-1] ** -0.5
        self._generator.manual_seed(zlib.crc32(f"{self._seed}/{name}".encode()))
        return tensor.normal_(0, deviation, generator=self._generator)[part].contiguous()

    def read_matrix(self, layer: str, shape: tuple[int, int], part: Part) -> Tensor:
        return self.read(f"{layer}.weight", shape, part)

    def holds(self, name: str) -> bool:
        return False


def _as_factors(name: str, scales: Tensor) -> Tensor:
    """Decode stored scales. MXFP8 keeps each in a byte, as a power of two."""
    if scales.dtype == torch.uint8:
        return scales.view(torch.float8_e8m0fnu).float()
    if not scales.is_floating_point():
        raise ModelError(f"{name} is stored as {scales.dtype}, which is no format of FP8 scales.")
    return scales.float()


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        try:
            names = set(json.loads(index.read_bytes())["weight_map"].values())
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ModelError(f"{index} is damaged. Download it again.") from None
        return [folder / name for name in sorted(names)]
    if files := sorted(folder.glob("*.safetensors")):
        return files
    raise ModelError(f"{folder} holds no .safetensors file, and no other format is read.")
