"""Handles any other OpenAI-compatible server, at a URL or started by the user's command."""

from pathlib import Path

from harness.engines.adapter import Adapter, Launch


class Openai(Adapter):
    """A server whose flags are unknown, so the user sets its limits."""

    reset_route = "/reset_prefix_cache"  # As vLLM has it. Trying costs nothing.

    @property
    def sizes_itself(self) -> bool:
        """True unless the command takes no model, as with a proxy, which needs no memory."""
        return not self.random_weights

    @property
    def weights_name(self) -> str | None:
        return None if self.random_weights else self.model.name

    @property
    def random_weights(self) -> bool:
        return not (self.program or self.spec.has_model_placeholder)

    def launch(self, weights: Path, port: int) -> Launch:
        places = {
            "{model}": weights,
            "{port}": port,
            "{dtype}": self.limits.dtype,
            "{context}": self.limits.context,
            "{slots}": self.slots,
        }
        words = self.spec.arguments
        for place, value in places.items():
            words = tuple(word.replace(place, str(value)) for word in words)
        return Launch(command=words, port=port)
