"""Keeps the garbage collector away from what is imported, which is most of a process's objects and never garbage."""

import gc

_USUAL = gc.get_threshold()


def hold_back() -> None:
    """While a process starts. Collecting would take a tenth of that time."""
    gc.set_threshold(100_000)


def settle() -> None:
    """Once it is ready. Else each full collection would walk all those objects, and every stream would wait."""
    gc.collect(0)
    gc.freeze()
    gc.set_threshold(*_USUAL)
