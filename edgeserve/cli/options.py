"""Options that several commands declare alike."""

from typing import Any

import typer


def text_option(metavar: str, help: str) -> Any:
    """Taken as text, for Settings to check."""
    return typer.Option(metavar=metavar, help=help, show_default=False)
