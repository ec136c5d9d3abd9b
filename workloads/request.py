"""Defines a workload's request: its lengths, its arrival time and the prefix that it shares."""

from collections.abc import Iterator

from msgspec import Struct

from workloads.body import Body

MAX_THINK_S = 10_000_000


class Message(Struct, frozen=True):
    role: str
    content: str


class Request(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    input_tokens: int
    output_tokens: int
    arrival_s: float | None = None
    tenant: str = ""
    request_class: str = ""
    priority: int | None = None
    # The index of the earlier request that must end before this one starts.
    after: int | None = None
    think_ms: int = 0  # The wait after that. It is an int because 0.0 would change hashes.
    session: int | None = None  # Where a file names sessions: `after` is worked out from this.
    # 0 is the main agent. Sub-agents that follow one another in a session run side by side, and
    # the main agent's next turn waits for them all.
    agent: int = 0
    # The prompt opens with these blocks, of these sizes. Equal ids stand for equal tokens, and
    # whatever follows the blocks belongs to this request alone.
    blocks: tuple[int, ...] = ()
    block_tokens: tuple[int, ...] = ()
    # The user's own prompt, in one of three forms. Without any, tokens are made up.
    text: str | None = None
    messages: tuple[Message, ...] = ()
    body: Body | None = None
    images: tuple[tuple[int, int], ...] = ()  # The width and height of each picture to make up.
    inputs: tuple[int, ...] = ()  # To embed: the length of each. They add up to input_tokens.
    # How many times the workload has started over before this request. Laps share no prefix.
    lap: int = 0

    @property
    def total_tokens(self) -> int:
        """The context that the request needs. For embeddings, this is the longest input."""
        return max(self.inputs) if self.inputs else self.input_tokens + self.output_tokens

    @property
    def own_texts(self) -> list[str]:
        """The parts of the user's own prompt, such as its messages."""
        if self.body:
            return self.body.texts()
        return [message.content for message in self.messages] or [self.text or ""]

    @property
    def own_text(self) -> str | None:
        """The user's own prompt as one string, or None where the tokens are made up."""
        return "\n\n".join(self.own_texts) if self.body or self.messages else self.text

    def sized_blocks(self) -> Iterator[tuple[int, int]]:
        """Pair each prefix block's id with its size in tokens."""
        return zip(self.blocks, self.block_tokens, strict=True)
