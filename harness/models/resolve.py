"""Finds a model's files from the name that a user gives, on this machine or on the Hub."""

import io
import os
from pathlib import Path
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace
from tqdm import tqdm

from harness.models.architecture import Architecture, NotUnderstood, Tensor
from harness.models.config import Config, read_config
from harness.models.gguf.header import gguf_config, is_gguf, read_header, shards_of
from harness.models.layers import read_layers, read_tensors
from harness.models.quantisation import Scheme, named_scheme, read_scheme
from harness.models.stored import as_stored
from harness.models.synthetic import PREFIX, checkpoint_path, synthetic_folder
from harness.models.tensors import weight_files
from harness.precision import BYTES_PER_VALUE, format_name
from tokendyno_errors import CheckpointError
from tokendyno_waits import bytes_so_far, waiting

DESCRIPTION = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
SECOND_COPIES = ["*/*", "consolidated*"]  # Such as onnx/ and Mistral's own format.


class Model(Struct, frozen=True, kw_only=True):
    name: str
    folder: Path
    revision: str | None = None  # The commit of a model from the Hub.
    synthetic: bool = False
    gguf: Path | None = None  # Set when the name is a GGUF file's.
    converted_from: str | None = None  # The checkpoint that such a file is taken to be made of.
    tokenizer: Path | None = None  # Its tokenizer.json.
    config: Config = field(default_factory=Config)
    scheme: Scheme | None = None  # None: its weights are not quantised.
    architecture: Architecture | None = None
    unknown: str | None = None  # Why there is no architecture, or one without tensors.

    @property
    def dtype(self) -> str | None:
        return self.config.dtype

    @property
    def quantisation(self) -> str | None:
        return self.scheme.name if self.scheme else None

    @property
    def context(self) -> int | None:
        return self.config.context

    @property
    def vocab_size(self) -> int | None:
        return self.config.vocab_size or None

    @property
    def weights_folder(self) -> Path:
        """The folder where the whole checkpoint is, or will be once it is fetched."""
        return checkpoint_path(self.name) if self.synthetic else self.folder

    def fetched(self) -> "Model":
        return resolve(self.name, weights=True)

    def fetch_code(self) -> None:
        """Fetch the Python files of a Hub model that brings its own code. tokendyno runs none."""
        if self.revision:
            download(f"{self.name.partition('@')[0]}@{self.revision}", weights=False, code=True)


def resolve(name: str, weights: bool = True) -> Model:
    """Find, fetch or write the model. `weights=False` gets only its config and tokenizer."""
    path = Path(name).expanduser().absolute()
    if name.lower().startswith(PREFIX):
        return _describe(name, synthetic_folder(name, weights), synthetic=True)
    if path.is_file() and is_gguf(path):
        return _describe_gguf(name, shards_of(path)[0])
    if name and path.is_dir():
        return _describe(name, path)
    if path.is_file():
        raise CheckpointError(
            f"The model {name} is a file, and not a GGUF file. Give a checkpoint's folder."
        )
    if name.startswith(("/", ".", "~")) or path.suffix.lower() == ".gguf":
        raise CheckpointError(f"The model {name} does not exist.")
    folder = _from_hub(name, weights)
    return replace(_describe(name, folder), revision=folder.name)  # The Hub's cache names it so.


def at_revision(name: str, revision: str | None) -> str:
    """Return a Hub id with its branch, tag or commit, in the form that `resolve` takes."""
    if not revision:
        return name
    if "@" in name or name.lower().startswith(PREFIX) or Path(name).expanduser().exists():
        raise CheckpointError(f"--revision is for a plain Hub id, and {name} is not one.")
    return f"{name}@{revision}"


def _from_hub(name: str, weights: bool) -> Path:
    folder = download(name, weights)
    if not (folder / "config.json").exists():
        raise CheckpointError(
            f"{name} has no config.json. If it holds GGUF files, download one and give its path."
        )
    files = weight_files(folder)
    if weights and not (files and all(file.exists() for file in files)):
        raise _unreachable(f"A whole set of safetensors files for {name}")
    return folder


def download(name: str, weights: bool, code: bool = False) -> Path:
    """Download a Hub id, which may end in "@revision", and return its folder."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # It is read on import.
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    disable_progress_bars()
    patterns = [*DESCRIPTION, "*.safetensors"] if weights else DESCRIPTION
    if code:
        patterns = [*patterns, "*.py"]
    repository, _, revision = name.partition("@")
    part = "weights" if weights else "config and tokenizer"
    bars: list[tqdm] = []

    class SilentBar(tqdm):  # type: ignore[misc]
        """Counts the Hub client's progress without drawing it."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False})
            bars.append(self)

        def display(self, *arguments: Any, **options: Any) -> None:
            pass

    def so_far() -> str:
        """Describe the bytes fetched so far. An old client counts only files, which gives ""."""
        counts = [(bar.n, bar.total) for bar in bars if bar.unit == "B" and bar.total]
        return bytes_so_far(*max(counts)) if counts else ""

    try:
        with waiting(f"fetching the {part} of {name} from the Hub", so_far):
            folder = snapshot_download(
                repository,
                revision=revision or None,
                allow_patterns=patterns,
                ignore_patterns=SECOND_COPIES,
                tqdm_class=SilentBar,
            )
        return Path(folder)
    except errors.RevisionNotFoundError:
        raise CheckpointError(f"{repository} has no branch, tag or commit {revision!r}.") from None
    except errors.HFValidationError:
        raise CheckpointError(
            f"The model {name!r} is not a folder, a Hub id such as Qwen/Qwen3-0.6B, "
            "or a name such as synthetic:qwen3-0.6b."
        ) from None
    except errors.GatedRepoError:
        raise CheckpointError(
            f"{name} is gated: accept its terms on the Hub, and set HF_TOKEN. To measure speed "
            "alone, a model such as synthetic:llama-3.1-8b needs no download."
        ) from None
    except errors.RepositoryNotFoundError:
        raise CheckpointError(
            f"There is no folder {name}, and the Hub has no such model. "
            "Check the spelling; for a private model, set HF_TOKEN."
        ) from None
    except Exception as error:  # Each release of the Hub's client brings another HTTP library's.
        raise _unreachable(name, error) from error


def _unreachable(name: str, error: Exception | None = None) -> CheckpointError:
    while error is not None and isinstance(error.__cause__, Exception):
        error = error.__cause__
    cause = f" ({str(error).strip().splitlines()[0]})" if error and str(error).strip() else ""
    return CheckpointError(
        f"{name} is not on this machine, and cannot be fetched from the Hub{cause}. Check its "
        "name. Without a network, give a folder, or random weights at real shapes: "
        "--model synthetic:qwen3-0.6b."
    )


def _describe(name: str, folder: Path, synthetic: bool = False) -> Model:
    config, tokenizer = read_config(folder), folder / "tokenizer.json"
    config, scheme = as_stored(folder, config, read_scheme(folder, config))
    model = Model(
        name=name,
        folder=folder,
        synthetic=synthetic,
        tokenizer=tokenizer if tokenizer.exists() else None,
        config=config,
        scheme=scheme,
    )
    return _with_architecture(model)


def _describe_gguf(name: str, path: Path) -> Model:
    header = read_header(path)
    config, storage = gguf_config(header, path), format_name(header.file_type)
    is_plain = storage in BYTES_PER_VALUE
    model = Model(
        name=name,
        folder=path.parent,
        gguf=path,
        config=replace(config, dtype=storage) if is_plain else config,
        scheme=None if is_plain else replace(named_scheme(storage), arithmetic="int8"),
    )
    return _with_architecture(model, header.tensors)


def _with_architecture(model: Model, tensors: tuple[Tensor, ...] = ()) -> Model:
    """Add what is understood of the architecture. An engine may run the model anyway."""
    architecture = None
    try:
        architecture = read_layers(model.config)
        architecture = replace(architecture, tensors=tensors or read_tensors(model.config))
    except NotUnderstood as reason:
        return replace(model, architecture=architecture, unknown=str(reason))
    return replace(model, architecture=architecture)
