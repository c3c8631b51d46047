"""Streaming next-cell prediction that abstains to hold an error rate."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nextcell.events.errors import NextcellError
    from nextcell.models.own_logits import fit_selector

__all__ = ["NextcellError", "fit_selector"]

# This file runs on every import of any part, so what it offers is loaded only when asked for.
_HOMES = {"NextcellError": "events.errors", "fit_selector": "models.own_logits"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nextcell' has no attribute '{name}'")
    return getattr(import_module(f"nextcell.{_HOMES[name]}"), name)
