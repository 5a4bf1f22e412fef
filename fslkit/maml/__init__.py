"""Model-agnostic meta-learning: the inner loop, the meta-gradient, networks and training recipes."""

from fslkit.maml.learner import MAML, ProtoMAML, Scores
from fslkit.maml.networks import curve_network
from fslkit.maml.outer import MetaGradient, evaluate, evaluate_fresh
from fslkit.maml.recipes import Recipe, build_model, in_form, prepare, preset, recipe_of, restore, sampler

__all__ = [
    "MAML",
    "MetaGradient",
    "ProtoMAML",
    "Recipe",
    "Scores",
    "build_model",
    "curve_network",
    "evaluate",
    "evaluate_fresh",
    "in_form",
    "prepare",
    "preset",
    "recipe_of",
    "restore",
    "sampler",
]
