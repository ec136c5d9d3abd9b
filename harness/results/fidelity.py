"""How far each engine's next-token distribution is from a reference's."""

from msgspec import Struct

from harness.results.metrics import Estimate


class Fidelity(Struct, frozen=True, kw_only=True):
    """One engine's distance from the reference. For the reference itself, it is the noise floor."""

    engine: str
    reference: str
    kl: Estimate | None  # KL(reference ‖ engine) in nats per token. None without logprobs.
    top1_share: Estimate  # How often the two would pick the same token.
    tokens: int
    # The reference's logprob of its own choice minus that of the engine's, in nats per token.
    regret: Estimate | None = None
