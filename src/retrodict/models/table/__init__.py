"""A model given as runs made elsewhere."""

from retrodict.models.table.model import RunTable

__all__ = ["RunTable"]
