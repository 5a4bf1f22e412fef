"""MOCA on a user's own sequences: train a model on them, save it, and load it for `moca.Online`."""

from fslkit.apply.sequences.model import Model, load, save
from fslkit.apply.sequences.training import train

__all__ = ["Model", "load", "save", "train"]
