"""How long a context may be. The planner and the engine must agree on it."""

from edgeserve.errors import UserError

# Unless the user asks for more.
MOST_CONTEXT_TOKENS = 65536


def longest_allowed(asked: int | None, trained: int) -> int:
    if asked and asked > trained:
        raise UserError(f"This model was trained for {trained} tokens of context: set --context to that or less.")
    return asked or min(trained, MOST_CONTEXT_TOKENS)
