"""Model-agnostic meta-learning: the inner loop, the meta-gradient, networks and training recipes."""

from fslkit.maml.learner import MAML, ProtoMAML, Scores
from fslkit.maml.networks import curve_network
from fslkit.maml.outer import MetaGradient, evaluate, evaluate_fresh
from fslkit.maml.recipes import (
    TITLES,
    Recipe,
    build_model,
    departures,
    from_settings,
    in_form,
    prepare,
    prepare_test,
    preset,
    recipe_of,
    restore,
    sampler,
)

__all__ = [
    "MAML",
    "TITLES",
    "MetaGradient",
    "ProtoMAML",
    "Recipe",
    "Scores",
    "build_model",
    "curve_network",
    "departures",
    "evaluate",
    "evaluate_fresh",
    "from_settings",
    "in_form",
    "prepare",
    "prepare_test",
    "preset",
    "recipe_of",
    "restore",
    "sampler",
]
