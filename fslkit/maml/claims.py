"""What a trained model's accuracy may be compared with."""

from dataclasses import fields, replace
from typing import Any

from fslkit.maml import published
from fslkit.maml.recipes import Recipe, preset

STUDY_TOLERANCE = 1.0  # points; the study and the kit each train once, and no interval over episodes covers that


def claim(name: str, recipe: Recipe, test: Recipe, n_test: int) -> dict[str, Any]:
    """The published figure, the protocol in words, and whether the two compare, as arguments of `Run.claim`.

    `name` is the preset that `recipe` started from. `test` gives the test episodes' form and inner steps.
    """
    setting = test.n_way, test.n_shot
    if name in ("study", "paper"):
        source = preset(name, n_way=test.n_way, n_shot=test.n_shot)
        comparable = recipe.same_method(source) and test.same_method(source) and recipe.n_updates == source.n_updates
    else:  # another method by design, so only the test data must match the paper's
        source = preset(name)
        comparable = test.split == "paper" and not test.within_alphabet
    unchanged = replace(
        recipe, n_epochs=source.n_epochs, epoch_length=source.epoch_length, n_validation=source.n_validation
    )
    changes = [f.name for f in fields(Recipe) if getattr(unchanged, f.name) != getattr(source, f.name)]
    protocol = [
        f"{name} recipe" + "".join(f", {field}={getattr(recipe, field)}" for field in changes),
        f"{recipe.n_updates:,} of {source.n_updates:,} updates",
        "inductive" if recipe.inductive else "transductive",
        f"{test.split} split" + (", within one alphabet" if test.within_alphabet else ""),
        f"{n_test:,} test episodes of {test.n_query} queries a class",
        f"{test.eval_steps} inner step{'s' * (test.eval_steps != 1)}",
        "one training seed",
    ]
    figures = {"study": published.STUDY, "alphabets": {}}.get(name, published.PAPER)
    return {
        "published": None if test.split == "own" else figures.get(setting),
        "protocol": "; ".join(protocol),
        "comparable": comparable,
        "tolerance": STUDY_TOLERANCE if name == "study" else 0.0,
    }
