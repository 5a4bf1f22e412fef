"""Everything that decides how a MAML model for images is built and trained, and the four named recipes."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor, nn

from fslkit.datasets import drawings, photos
from fslkit.datasets.episodes import Episodes, EpisodeSampler
from fslkit.datasets.images import Classes
from fslkit.datasets.omniglot import N_DRAWINGS, Splits, split_characters, split_own
from fslkit.maml import networks
from fslkit.maml.learner import MAML, ProtoMAML
from fslkit.maml.outer import evaluate

TITLES = {
    "study": "The study's recipe",
    "paper": "The paper's recipe",
    "best": "The kit's own recipe",
    "alphabets": "The kit's model for look-alike characters",
    "custom": "Your own model",
}

_AMOUNTS = ("n_episodes", "n_epochs", "epoch_length", "n_validation")  # how much a recipe trains, and not how
_PHOTO_SIZE = 32  # pixels
_CLASSES_AT_ONCE = 100  # that `prepare` takes, since centring needs several times the images' memory
# What a preset may do to drawings, and must not do to photographs: a cat's mirror image is no new class.
_AS_PHOTOGRAPHED = dict(invert=False, centre=False, rotations=False, mirrors=False)


@dataclass(frozen=True)
class Recipe:
    """The defaults are the study's at 5 ways. The parameters cell of `maml_omniglot` explains each field."""

    # An episode.
    n_way: int = 5
    n_shot: int = 5
    n_query: int = 15

    # The data.
    split: str = "study"
    invert: bool = False
    centre: bool = False
    rotations: bool = False
    mirrors: bool = False
    warp: bool = False
    within_alphabet: bool = False
    size: int | None = None  # the side of colour photographs, in pixels; None is for grey drawings of 28 × 28

    # The model.
    network: str = "study"
    prototypes: bool = False
    n_shared: int = 0
    anil: bool = False
    first_order: bool = False
    learn_rates: bool = False
    inductive: bool = False

    # The inner loop.
    inner_lr: float = 0.4
    inner_steps: int = 1
    eval_steps: int = 3

    # The outer loop.
    outer_lr: float = 1e-3
    cosine: bool = False
    n_episodes: int = 32
    n_epochs: int = 100
    epoch_length: int = 34
    n_validation: int = 96
    retrain: bool = False

    @property
    def n_updates(self) -> int:
        return self.n_epochs * self.epoch_length

    @property
    def form(self) -> str:
        """Its episodes in words, such as "5-way 1-shot"."""
        return f"{self.n_way}-way {self.n_shot}-shot" + ", within one alphabet" * self.within_alphabet

    def as_claim(self, seed: int) -> dict[str, Any]:
        """What `run.claim` needs to know about an accuracy on this recipe's test episodes."""
        protocol = [
            f"{self.n_updates:,} updates of {self.n_episodes} episodes, from one training seed",
            "inductive" if self.inductive else "transductive",
            f"{self.split} split" + (f", in colour at {self.size} pixels" if self.size else ""),
            f"{self.n_query} {'query' if self.n_query == 1 else 'queries'} a class",
            f"{self.eval_steps} inner step{'s' * (self.eval_steps != 1)}",
        ]
        return {
            "unit": "%",
            "measure": f"Accuracy at {self.form}",
            "protocol": "; ".join(protocol),
            "settings": asdict(self) | {"n_updates": self.n_updates},
            "episodes": (seed, self.split, self.within_alphabet, self.n_way, self.n_shot, self.n_query),
        }

    def same_method(self, other: "Recipe") -> bool:
        """Whether two recipes differ only in how many episodes they train and validate on."""
        return replace(self, **{name: getattr(other, name) for name in _AMOUNTS}) == other


def recipe_of(about: dict[str, Any]) -> Recipe:
    """The recipe that a weights file records."""
    return Recipe(**about["recipe"])


def preset(name: str = "study", **changes: Any) -> Recipe:
    """A named recipe with some fields changed. Fields that the sources tie to the ways and shots follow them."""
    recipe = replace(Recipe(), **changes)
    if name in ("study", "paper"):
        n_spare = N_DRAWINGS - recipe.n_shot  # what the support set leaves for queries
        recipe = replace(recipe, n_query=max(1, min(15, n_spare)))
        if recipe.n_way >= 20:
            recipe = replace(recipe, inner_lr=0.1, inner_steps=5, eval_steps=5, n_episodes=16, epoch_length=68)
        if name == "paper":  # its inner loss is n_way times the mean, which a rate of 2.0 on the mean equals
            recipe = replace(recipe, split="rotated", invert=True, network="original", inner_lr=2.0)
            recipe = replace(recipe, n_query=max(1, min(recipe.n_shot, n_spare)))
            recipe = replace(recipe, n_epochs=60, epoch_length=1000, n_validation=640)
    else:
        recipe = {"best": _BEST, "alphabets": _ALPHABETS}[name]
    return replace(recipe, **changes)


def from_settings(settings: Mapping[str, Any], n_examples: int | None = None) -> Recipe:
    """The recipe for the parameters of `maml_omniglot`. The `preset` fills in each that is None.

    For any images but Omniglot's and the glyphs, `n_examples` is the size of their smallest class.
    """
    changes = {field.name: settings[field.name] for field in fields(Recipe) if settings[field.name] is not None}
    if n_examples is not None:
        if settings["split"] not in (None, "own") or settings["within_alphabet"]:
            raise ValueError("`split` and `within_alphabet` are for Omniglot, and not allowed with other images.")
        changes |= dict(split="own", within_alphabet=False)
    elif settings["colour"]:
        raise ValueError("`colour` needs your own images. Set `dataset` to a folder with a folder for each class.")

    if settings["dataset"] in photos.BENCHMARKS and not settings["colour"]:
        raise ValueError(f"colour=False is not allowed with {settings['dataset']}, which holds photographs.")
    if settings["colour"]:
        if settings["invert"] or settings["centre"]:
            raise ValueError("`invert` and `centre` are for drawings, and not allowed with `colour`.")
        changes = _AS_PHOTOGRAPHED | {"size": _PHOTO_SIZE} | changes
    elif settings["size"]:
        raise ValueError("`size` is for photographs, so set colour=True. Drawings are always 28 pixels wide.")
    recipe = preset(settings["preset"], **changes)
    if n_examples is not None and "n_query" not in changes:
        recipe = replace(recipe, n_query=max(1, min(recipe.n_query, n_examples - recipe.n_shot)))
    _usual_model(recipe)  # which refuses a size that is too small, before any image is read
    return recipe


_BEST = Recipe(
    n_way=60,
    n_shot=1,
    n_query=1,
    split="paper",
    invert=True,
    centre=True,
    rotations=True,
    mirrors=True,
    warp=True,
    network="pooled",
    prototypes=True,
    n_shared=2,
    learn_rates=True,
    inductive=True,
    inner_lr=0.1,
    eval_steps=1,
    outer_lr=3e-3,
    cosine=True,
    n_episodes=2,
    n_epochs=12,
    epoch_length=500,
    n_validation=48,
)
_ALPHABETS = replace(_BEST, split="alphabets", within_alphabet=True, n_way=20, n_query=3, n_validation=96)


def build_model(recipe: Recipe, body: tuple[nn.Module, int] | None = None, method: type[MAML] | None = None) -> MAML:
    """A freshly initialised model, drawn from torch's global generator as every `nn.Module` is.

    body    a backbone of your own in place of the recipe's, and its number of features; it takes images
            (image, channel, size, size) to features (image, feature)
    method  a subclass of `MAML` in place of it, or of `ProtoMAML` if the recipe has prototypes
    """
    n_channels, size = (3, recipe.size) if recipe.size else (1, 28)
    backbone, n_features = body or networks.BODIES[recipe.network](n_channels, size)
    layers = _layers(backbone)
    n_shared = len(layers) if recipe.anil else recipe.n_shared
    is_original = recipe.network == "original" and body is None
    if not recipe.prototypes:  # ProtoMAML makes its head from each support set
        layers.append(_original_head(n_features, recipe.n_way) if is_original else nn.Linear(n_features, recipe.n_way))
    if n_shared >= len(layers) and not recipe.anil:
        raise ValueError(
            f"n_shared={n_shared} leaves none of your backbone to adapt. Set n_shared=0, or give the backbone as an "
            "nn.Sequential, whose leading layers it counts."
        )

    method = method or (ProtoMAML if recipe.prototypes else MAML)
    if issubclass(method, ProtoMAML) != recipe.prototypes:
        base = "ProtoMAML" if recipe.prototypes else "MAML"
        raise ValueError(f"With prototypes={recipe.prototypes}, {method.__name__} must subclass maml.{base} directly.")
    model = method(
        networks.Network(*layers[n_shared:]),
        recipe.inner_lr,
        shared=networks.Network(*layers[:n_shared]) if n_shared else None,
        first_order=recipe.first_order,
        learn_rates=recipe.learn_rates,
        inductive=recipe.inductive,
    )
    if is_original:
        model.leave_to_outer_loop([name for name in model.adapted if name.endswith(".shift")])
    return model


def _original_head(n_features: int, n_way: int) -> nn.Linear:
    """The MAML authors start their last layer from unit Gaussians, and with no bias."""
    head = nn.Linear(n_features, n_way)
    nn.init.normal_(head.weight)
    nn.init.zeros_(head.bias)
    return head


def _layers(backbone: nn.Module) -> list[nn.Module]:
    """A plain sequence comes apart. Any other module may have a `forward` of its own, and stays whole."""
    is_plain = type(backbone) in (nn.Sequential, networks.Network)
    return list(backbone) if is_plain and isinstance(backbone, nn.Sequential) else [backbone]


def _usual_model(recipe: Recipe) -> MAML:
    with torch.random.fork_rng(devices=[]):
        return build_model(recipe)


def departures(model: MAML, recipe: Recipe, episodes: Episodes) -> dict[str, Any]:
    """What a weights file must record, so that `restore` never puts the recipe's own model in this one's place.

    own_model   whether the recipe's model cannot take these weights, or then scores these episodes differently
    own_method  the name of the model's class, if that is not the recipe's
    """
    usual = _usual_model(recipe).to(episodes.support.device)
    own_method = None if type(model) is type(usual) else type(model).__name__
    try:
        usual.load_state_dict(model.state_dict())
    except RuntimeError:
        return {"own_model": True, "own_method": own_method}
    steps = [recipe.eval_steps]
    expected, found = (evaluate(each, episodes, steps, loss=usual.loss).query_loss for each in (usual, model))
    return {"own_model": not torch.allclose(found, expected, rtol=1e-3, equal_nan=True), "own_method": own_method}


def restore(
    state: dict[str, Tensor], about: dict[str, Any], build: Callable[[Recipe], MAML] | None = None
) -> tuple[MAML, Recipe]:
    """The model and recipe of a weights file that `maml_omniglot` wrote: `restore(*load_weights(path))`.

    A file holds no code. So for a network or an inner loop of your own, also give the function that built the model.
    """
    if build is None and any(map(about.get, ("own_model", "own_method", "edited_method"))):
        raise ValueError(
            "These weights belong to a network or an inner loop of your own, and a weights file holds no code. "
            "Load them in Python, with your notebook's function: maml.restore(*load_weights(path), build_model)."
        )
    recipe = recipe_of(about)
    model = (build or build_model)(recipe)
    if type(model) in (MAML, ProtoMAML):
        if name := about.get("own_method"):
            raise ValueError(f"These weights were trained as {name}. Have your function pass it as `method`.")
        if about.get("edited_method") and model.method is None:
            raise ValueError(
                "These weights were trained with an edited inner loop. Have your function return the model with "
                ".using(query_loss), and your own query_loss."
            )
    model.load_state_dict(state)
    return model, recipe


def prepare(characters: Classes, recipe: Recipe) -> Splits:
    """Split drawings (ink 0, paper 1) or photographs, and give them the recipe's form."""
    return Splits(*(_formed(classes, recipe) for classes in _split(characters, recipe)))


def prepare_test(characters: Classes, recipe: Recipe) -> Classes:
    """The test classes of `prepare`, without the work on the others."""
    return _formed(_split(characters, recipe).test, recipe)


def _split(characters: Classes, recipe: Recipe) -> Splits:
    return split_own(characters, recipe.n_way) if recipe.split == "own" else split_characters(characters, recipe.split)


def _formed(classes: Classes, recipe: Recipe) -> Classes:
    parts = [in_form(examples, recipe) for examples in classes.examples.split(_CLASSES_AT_ONCE)]
    return replace(classes, examples=torch.cat(parts))


def in_form(images: Tensor, recipe: Recipe) -> Tensor:
    """Images as the recipe's network takes them.

    Drawings are (..., 1, 28, 28) with ink 0 and paper 1, and photographs are uint8 (..., 3, size, size).
    """
    if recipe.size:
        return images / 255
    ink = drawings.centre_on_ink(1 - images) if recipe.centre else 1 - images
    return ink if recipe.invert else 1 - ink


def sampler(classes: Classes, recipe: Recipe, training: bool = False) -> EpisodeSampler:
    """The recipe's episodes of one split. Only the split "rotated" augments any but the training episodes."""
    if training:
        classes = drawings.with_symmetries(classes, recipe.rotations, recipe.mirrors)
    sizes = recipe.n_way, recipe.n_shot, recipe.n_query
    warp, rotate = training and recipe.warp, recipe.split == "rotated"
    return EpisodeSampler(classes, *sizes, within_alphabet=recipe.within_alphabet, warp=warp, rotate=rotate)
