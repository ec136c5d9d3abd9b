"""Hides the stored ceilings that would mislead, which a new run would not record."""

from msgspec.structs import replace

from harness.results.run import Cell, Results

GUESSED_EXPERTS = "The engine does not say how many experts a step read"  # In the stored note.


def with_sound_ceilings(results: Results) -> Results:
    """Drop each ceiling that ignores speculation, or guesses the experts that a batch read."""
    speculating = {engine.label for engine in results.environment.engines if engine.speculates}

    def misleads(cell: Cell) -> bool:
        if cell.ceiling is None:
            return False
        speculates = cell.engine in speculating or (cell.tokens_per_step or 1) > 1
        if speculates and cell.ceiling.tokens_per_step != cell.tokens_per_step:
            return True
        return GUESSED_EXPERTS in (cell.ceiling.note or "") and cell.concurrency != 1

    cells = (replace(cell, ceiling=None) if misleads(cell) else cell for cell in results.cells)
    return replace(results, cells=tuple(cells))
