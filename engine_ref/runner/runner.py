"""Executes plans on one device: it updates the rows, runs the model, samples and copies back."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from engine_ref.core.plan import NO_MASKS, Capacity, Masks, Paused, Pending, Plan, Result
from engine_ref.model.decoder import Decoder, Hidden
from engine_ref.runner.graphs import Graphs
from engine_ref.runner.inputs import Inputs, Packer, Shape
from engine_ref.runner.logits_processors import LogitsProcessors
from engine_ref.runner.speculation import Speculation
from engine_ref.runner.state import DeviceState
from engine_ref.runner.transfer import download

EMPTY_PLAN = Plan([], [], [], [], [])


class Sampled(NamedTuple):
    tokens: Tensor  # [draw]
    experts_touched: Tensor | None


class Runner:
    """Runs plans on one stream, so that each step sees all that earlier steps wrote."""

    def __init__(self, model: Decoder, state: DeviceState, capacity: Capacity) -> None:
        self.model, self.state = model, state
        largest = Shape(capacity.token_budget, capacity.max_draws, mixed=True)
        self.packer = Packer(state, largest, model.ops.attention, 1 + capacity.max_drafts)
        self.graphs = Graphs[Sampled]()
        self.processors = LogitsProcessors(model, state, capacity)
        self.speculation = Speculation(state)
        # All graphs share this buffer, since one for each would take gigabytes.
        self.logits = torch.empty(
            (capacity.max_draws, capacity.vocab_size), dtype=model.dtype, device=state.device
        )

    @torch.inference_mode()
    def submit(self, plan: Plan) -> Pending:
        inputs, graph = self.prepare(plan)
        return self.finish(plan, inputs, *self.run(inputs, graph), NO_MASKS)

    @torch.inference_mode()
    def submit_paused(self, plan: Plan) -> Paused:
        inputs, graph = self.prepare(plan)
        drafts = self.speculation.read_drafts(plan, inputs.batch)  # Ahead of the forward pass.
        outputs = self.run(inputs, graph)

        @torch.inference_mode()
        def resume(masks: Masks) -> Pending:
            return self.finish(plan, inputs, *outputs, masks)

        return Paused(resume, drafts, self.processors.mask_buffer)

    def prepare(self, plan: Plan) -> tuple[Inputs, Shape | None]:
        """Update the rows, load the step and make its drafts."""
        self.state.apply(plan)
        inputs, graph = self.load(plan)
        self.speculation.draft(plan, inputs.batch)
        return inputs, graph

    def load(self, plan: Plan, offset: int = 0) -> tuple[Inputs, Shape | None]:
        """Put a step's inputs on the device, and choose its graph if one fits.

        A decode with slack begins at its row's newest token, or `offset` positions after it.
        """
        prefixes = self.packer.shared_prefixes(plan)
        shape = Shape.of(plan, bool(prefixes))
        # Scoring a prompt needs every position's hidden state, which graphs do not keep.
        scores_prompt = bool(self.processors.scored_chunks(plan))
        graph = None if scores_prompt else self.graphs.holding(shape)
        inputs = self.packer.send(plan, graph or shape, prefixes)
        inputs = inputs._replace(scores_prompt=scores_prompt)
        self.speculation.place(plan, inputs, offset)
        return inputs, graph

    def run(self, inputs: Inputs, graph: Shape | None) -> tuple[Sampled, Hidden | None]:
        """Run the model and the sampler."""
        if graph:
            return self.graphs.replay(graph), None
        hidden = self.forward(inputs)
        return self.sample(inputs, hidden), hidden

    def forward(self, inputs: Inputs) -> Hidden:
        model, batch = self.model, inputs.batch
        return model.forward(model.embed(batch), batch, self.state.kv, inputs.wanted)

    def sample(self, inputs: Inputs, hidden: Hidden) -> Sampled:
        model, draws = self.model, len(inputs.draw_tokens)
        if inputs.scores_prompt:
            hidden = hidden.select(inputs.draw_tokens)
        logits = model.logits(hidden, out=self.logits[:draws])
        tokens = model.ops.sample(logits, inputs.draws, self.state.token_table)
        return Sampled(tokens, model.expert_counts.count_nonzero() if model.moe_layers else None)

    def finish(
        self, plan: Plan, inputs: Inputs, sampled: Sampled, hidden: Hidden | None, masks: Masks
    ) -> Pending:
        """Apply what single requests ask for, accept drafts, and start copying the result back."""
        processors, special = self.processors, self.processors.draws(plan)
        processors.resample(special, masks, self.logits, inputs.draws, sampled.tokens)
        scores = processors.score_draws(special, self.logits, sampled.tokens)
        prompts = {
            chunk.row: processors.score_prompt(first, chunk, hidden)
            for first, chunk in processors.scored_chunks(plan)
            if hidden
        }
        accepted = None
        if plan.drafts:
            accepted = self.speculation.accept(plan, inputs.batch, sampled.tokens)
        wait = download(sampled.tokens, sampled.experts_touched, accepted)
        count = plan.decode_tokens + sum(chunk.samples for chunk in plan.chunks)

        def result() -> Result:
            tokens, touched, kept = wait()
            prompt_scores = {row: pending() for row, pending in prompts.items()}
            layers = self.model.moe_layers
            return Result(tokens[:count], scores(), prompt_scores, touched or 0, layers, kept or [])

        return result

    def idle_step(self, shape: Shape) -> Callable[[], Sampled]:
        """Give a step of padding alone, for compiling and capturing."""
        inputs = self.packer.send(EMPTY_PLAN, shape)
        return lambda: self.sample(inputs, self.forward(inputs))

    def close(self) -> None:
        self.graphs = Graphs()
        self.speculation.draft_model = None
