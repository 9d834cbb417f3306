"""From open requests to one batch a step, and from its logits to their tokens."""
