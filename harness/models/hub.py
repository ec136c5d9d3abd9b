"""Fetches a model from the Hugging Face Hub, or finds it in the Hub's cache."""

import io
import os
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tokendyno_errors import CheckpointError
from tokendyno_waits import bytes_so_far, waiting

DESCRIPTION = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt"]
SECOND_COPIES = ["*/*", "consolidated*"]  # Such as onnx/ and Mistral's own format.


class _Progress:
    """Collects a download's progress from the Hub client's tqdm bars, without drawing them."""

    def __init__(self) -> None:
        self._bars: list[tqdm] = []

    def bar_class(self) -> Any:
        bars = self._bars

        class Bar(tqdm):  # type: ignore[misc]
            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False})
                bars.append(self)

            def display(self, *arguments: Any, **options: Any) -> None:
                pass

        return Bar

    def so_far(self) -> str:
        """Describe the bytes fetched so far. An old client counts only files, which gives ""."""
        counts = [(bar.n, bar.total) for bar in self._bars if bar.unit == "B" and bar.total]
        return bytes_so_far(*max(counts)) if counts else ""


def download(name: str, weights: bool) -> Path:
    """Download a Hub id, which may end in "@revision", and return its folder."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # It is read on import.
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    disable_progress_bars()
    patterns = [*DESCRIPTION, "*.safetensors"] if weights else DESCRIPTION
    repository, _, revision = name.partition("@")
    progress, part = _Progress(), "weights" if weights else "config and tokenizer"
    try:
        with waiting(f"fetching the {part} of {name} from the Hub", progress.so_far):
            folder = snapshot_download(
                repository,
                revision=revision or None,
                allow_patterns=patterns,
                ignore_patterns=SECOND_COPIES,
                tqdm_class=progress.bar_class(),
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
        raise unreachable(name, error) from error


def unreachable(name: str, error: Exception | None = None) -> CheckpointError:
    while error is not None and isinstance(error.__cause__, Exception):
        error = error.__cause__
    cause = f" ({str(error).strip().splitlines()[0]})" if error and str(error).strip() else ""
    return CheckpointError(
        f"{name} is not on this machine, and cannot be fetched from the Hub{cause}. Check its "
        "name. Without a network, give a folder, or random weights at real shapes: "
        "--model synthetic:qwen3-0.6b."
    )
