"""Any other OpenAI-compatible server: at a URL, or started with the user's own command."""

from pathlib import Path

from harness.engines.adapter import Adapter, Launch


class Openai(Adapter):
    """We know none of its flags, so its limits are the user's to set."""

    reset_route = "/reset_prefix_cache"  # As vLLM has it. Trying costs nothing.

    @property
    def sizes_itself(self) -> bool:
        """A command that loads no model of ours, such as a proxy, is taken to need no memory."""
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
