"""The scheduler's decisions, as pure functions: what runs next, and how prompts share a pass.

A listener needs output at the pace that it plays. A sequence's *slack* is how long its listener
could go on with the output so far. A sequence with no listener, or no output yet, has a slack of
None. Work goes first to a sequence about to run dry, then to prompts, which give first output, and
then to sequences that are ahead. With nothing else to do, every sequence runs flat out.
"""

from collections.abc import Sequence
from typing import NamedTuple

URGENT_SECONDS = 0.12
"""A prefill pass and the next decode step take about this long on a busy device."""
AHEAD_SECONDS = 1.0
LOST_SECONDS = -2.0
"""A sequence this far behind cannot be heard smoothly any more, so others do not wait for it."""
LARGE_BATCH = 64
"""A batch of this size, padding included, runs several decode steps in a row."""


class StepPlan(NamedTuple):
    prefill: bool
    decode: bool


def _is_urgent(slack: float | None) -> bool:
    return slack is not None and LOST_SECONDS < slack < URGENT_SECONDS


def plan_step(slacks: Sequence[float | None], prompts_waiting: bool) -> StepPlan:
    """`slacks` are those of the sequences that are ready to decode."""
    if not prompts_waiting or any(map(_is_urgent, slacks)):
        return StepPlan(prefill=False, decode=True)
    all_ahead = all(slack is not None and slack > AHEAD_SECONDS for slack in slacks)
    return StepPlan(prefill=True, decode=not all_ahead)


def steps_in_a_row(batch_size: int, max_steps: int) -> int:
    """How many decode steps run before the host next looks at the batch.

    The device is idle while the host packs a step and hands out its results, and in a large batch
    that takes as long as the step. In a small one, it matters more that a prompt can join at once.
    """
    return max_steps if batch_size >= LARGE_BATCH else 1


def share_prefill(remaining: Sequence[int], budget: int, alignment: int) -> list[int]:
    """How many tokens of each prompt the next pass computes. The oldest prompt comes first.

    Each prompt first gets up to a quarter of the budget, so that a short one need not wait for a
    long one to end. The oldest then get what is left. In the pass, each prompt's tokens are padded
    to a multiple of `alignment`.
    """
    wanted = [-(-tokens // alignment) for tokens in remaining]
    given, left = [0] * len(wanted), budget // alignment
    for limit in (max(1, left // 4), left):
        for index, blocks in enumerate(wanted):
            more = min(min(blocks, limit) - given[index], left)
            given[index] += more
            left -= more
    return [min(blocks * alignment, n) for blocks, n in zip(given, remaining, strict=True)]
