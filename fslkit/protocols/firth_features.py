"""The protocol of the notebook `firth_features`."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from fslkit import firth
from fslkit.datasets import _mini_features, backbones, cifar_fs, sources
from fslkit.datasets.images import Classes
from fslkit.plots import charts, pictures
from fslkit.protocols import (
    _firth_answers,
    _firth_claims,
    _firth_data,
    _firth_experiments,
    _firth_figures,
    _firth_mini,
    _firth_stored,
    _firth_summary,
    _shared,
)
from fslkit.protocols._firth_claims import FEATURE_NAMES
from fslkit.protocols._firth_data import Inputs
from fslkit.protocols._firth_experiments import Experiment, Fit
from fslkit.protocols._firth_mini import MiniExperiment
from fslkit.runs import parameters, storage
from fslkit.runs.claims import estimate
from fslkit.runs.opening import OutOfOrder, Plan, Protocol, Setup
from fslkit.runs.parameters import (
    Parameter,
    ParameterError,
    Rule,
    flag,
    number,
    one_of,
    optional,
    several,
    whole,
    word_or_folder,
)
from fslkit.runs.run import Run

_HEADS = ("linear", "mlp", "cosine", "dc")
_COEFFICIENTS = several(number(0, 10**6, ends=True))
_PARAMETERS = {
    "dataset": Parameter("auto", word_or_folder(*_firth_data.DATASETS)),
    "features": Parameter(None, optional(parameters.path)),
    "mini": Parameter(None, optional(several(one_of(*_mini_features.KINDS)))),
    "backbone": Parameter(None, optional(str)),
    "head": Parameter(None, optional(several(one_of(*_HEADS)))),
    "n_way": Parameter(None, optional(several(whole(2, 1000)))),
    "n_shot": Parameter(None, optional(several(whole(1, 599)))),
    "imbalanced": Parameter(None, optional(flag)),
    "rival": Parameter(None, optional(several(one_of("l2", "confidence", "frequency", "step", "both")))),
    "lam": Parameter(None, optional(_COEFFICIENTS)),
    "l2": Parameter(_firth_experiments.L2_GRID, _COEFFICIENTS),
    "n_epochs": Parameter(None, optional(whole(1, 100_000))),
    "lr": Parameter(None, optional(number(0, 100))),
    "batch_size": Parameter(None, optional(whole(1))),
    "n_samples": Parameter(_firth_experiments.N_SAMPLES, whole(1, 10_000)),
    "n_query": Parameter(15, whole(1, 10_000)),
    "n_validation": Parameter(None, optional(whole(2))),
    "n_test": Parameter(None, optional(whole(2))),
    "n_images": Parameter(None, optional(whole(2, 600))),
    "image_size": Parameter(None, optional(whole(32, 1024))),
    "backbone_steps": Parameter(None, optional(whole(0))),
    "depth": Parameter(10, whole(10, 100)),
    "width": Parameter(2, whole(1, 20)),
}
_BRIEF = dict(n_epochs=None, n_images=100, image_size=224, backbone_steps=0, imbalanced=False)
_PROFILES: dict[str, dict[str, Any]] = {
    "smoke": dict(n_epochs=2, n_images=20, image_size=32, backbone_steps=2, imbalanced=True),
    "quick": _BRIEF,
    "saved": _BRIEF,
    "full": dict(n_epochs=None, n_images=600, image_size=224, backbone_steps=8000, imbalanced=True),
}


def _set_up(settings: dict[str, Any]) -> Setup:
    resolved = parameters.fill(settings, _PROFILES[settings["profile"]])
    plan = _with_heads(Plan(**settings | resolved))
    is_own = bool(plan.features) or plan.dataset not in _firth_data.DATASETS
    _firth_mini.check(plan)
    if not (is_own or _firth_mini.is_alone(plan)) and plan.n_needed > plan.n_images:
        raise ParameterError(f"n_shot={plan.n_needed - 1} is not allowed: it must be below n_images={plan.n_images}.")
    if plan.depth % 6 != 4:
        raise ParameterError(f"depth={plan.depth} is not allowed: it must be 6n + 4, such as 10, 16, 22 or 28.")
    if plan.backbone and plan.backbone != "s2m2":
        backbones.from_timm(plan.backbone)  # checks the name, and loads nothing yet
    if plan.features and (plan.backbone or plan.dataset != "auto"):
        raise ParameterError("`features` takes the place of images, so it is not allowed with `dataset` or `backbone`.")

    if _firth_mini.is_alone(plan):
        inputs = Inputs("mini", _firth_mini.N_TEST_CLASSES, [], ready=_mini_features.load("proper"))
    elif _firth_data.has_shipped_features(plan):
        inputs = _firth_data.shipped_inputs(plan.n_images)
    else:
        inputs = _firth_data.find_inputs(plan.dataset, plan.features, plan.n_images, plan.n_needed, "dc" in plan.heads)
    if max(plan.n_way or [0]) > inputs.n_test_classes:
        raise ParameterError(f"n_way={max(plan.n_way)} is not allowed: there are {inputs.n_test_classes} test classes.")
    if _firth_mini.kinds(plan):
        inputs = inputs._replace(fingerprints=[*inputs.fingerprints, _mini_features.fingerprint()])
    return Setup(resolved, _idle(plan, inputs), inputs, other_inputs=inputs.fingerprints)


def _with_heads(plan: Plan) -> Plan:
    plan.heads = [head for head in _HEADS if head in (plan.head or _HEADS)]
    usual_shots = [n_shot for head in plan.heads for n_shot in _firth_experiments.design(plan.profile, head).shots]
    plan.n_needed = max(plan.n_shot or usual_shots) + 1
    return plan


def _backbone_names(plan: Plan, inputs: Inputs) -> set[str | None]:
    return {_firth_data.backbone_name(plan.backbone, inputs.kind, head) for head in plan.heads}


def _idle(plan: Plan, inputs: Inputs) -> dict[str, str]:
    names = _backbone_names(plan, inputs)
    from_timm = (backbones.from_timm(name, plan.image_size) for name in names if name and name != "s2m2")
    if inputs.shipped:  # which spares importing timm
        resizes = backbones.DEFAULT in names
    else:
        resizes = any(backbone.size == plan.image_size for backbone in from_timm)
    trains = "s2m2" in names and plan.backbone_steps
    cases = [
        ("n_query", inputs.kind == "mini" and "unit" not in plan.mini, "the paper fixes its queries on mini-ImageNet"),
        ("backbone", inputs.kind == "glyphs", "the stand-in has a small network of its own"),
        ("image_size", not resizes, "no backbone of this run takes images of any size"),
        ("depth width", not trains, "no backbone is trained: that needs `backbone_steps`, and a head on S2M2-R"),
        ("backbone_steps", "s2m2" not in names, "no head of this run uses S2M2-R"),
        ("n_images", inputs.kind in ("files", "folder") and not trains, "every example of your own data is used"),
        ("n_samples", "dc" not in plan.heads, "it belongs to the head dc"),
        ("l2", bool(plan.rival) and "l2" not in plan.rival, "`rival` leaves L2 out"),
        ("rival l2 n_epochs lr batch_size", plan.heads == ["dc"], "the head dc has no SGD and no rival"),
        ("imbalanced", not {"linear", "mlp"} & {*plan.heads}, "it belongs to the heads linear and mlp"),
        ("n_images n_samples imbalanced", inputs.kind == "mini", "it is not part of the experiments on mini-ImageNet"),
    ]
    return {name: reason for group, applies, reason in cases if applies for name in group.split()}


PROTOCOL = Protocol("firth_features", _PARAMETERS, _set_up, _firth_summary.summarise)


def open_run(namespace: dict[str, Any], **more_rules: Rule) -> tuple[Run, Plan, Inputs]:
    """Check the parameters in a notebook's `globals()`, check the data, and open the run.

    The plan also holds `heads`, and `trains_backbone`.
    """
    run, plan, inputs = PROTOCOL.open_run(namespace, **more_rules)
    plan = _with_heads(plan)
    plan.trains_backbone = bool(plan.backbone_steps) and "s2m2" in _backbone_names(plan, inputs)
    return run, plan, inputs


def show_data(run: Run, inputs: Inputs) -> None:
    """Draw a few classes: as images, or for a file of features on their first two principal components."""
    if inputs.pictures:
        figure = pictures.sheet(inputs.pictures.examples, inputs.pictures.names)
        run.figure("classes", figure, f"Some of the classes in {inputs.pictures.source}.")
    elif inputs.ready:
        run.figure("classes", _firth_figures.clusters(inputs.ready.test), f"Test classes: {inputs.ready.test.source}.")


def add_geometric_claim(run: Run, estimates: Tensor) -> None:
    """Claim that Firth's estimates (trial, N) of p = 0.5 have no bias."""
    run.add_claim(_firth_claims.geometric_claim(estimates))


def base_images(run: Run, plan: Plan) -> Classes:
    """CIFAR-FS's base classes, recorded as data of the run."""
    base = cifar_fs.load_cifar_fs("base", plan.n_images)
    run.uses("CIFAR-FS base classes", sources.fingerprint(base.examples))
    return base


def keep_backbone(run: Run, plan: Plan, model: firth.S2M2, base: Classes, losses: Sequence[float]) -> storage.Weights:
    """Save an S2M2-R network that this run has trained, and show its losses."""
    history = _shared.loss_history("s2m2", losses, every=100).drop(columns="model")
    run.save_table("history_train", history)
    figure = charts.curves({"S2M2-R (yours)": history}, "step", {"loss": "training loss"})
    run.figure("learning_curve", figure, "Your backbone's loss. Mixup, which is a harder task, takes over halfway.")
    shape = dict(depth=plan.depth, width=plan.width, n_classes=len(base), scale=model.scale)
    return run.save_weights("s2m2", model, shape=shape, n_steps=plan.backbone_steps, n_images=base.examples.shape[1])


def experiments(run: Run, plan: Plan, inputs: Inputs, s2m2: storage.Weights | None = None) -> list[Experiment]:
    """Extract the features, through this S2M2-R network or else the shipped one, and list what to fit on them."""
    if inputs.kind == "mini":
        return []
    extract = cache(partial(_firth_data.extract, run, plan, inputs, s2m2=s2m2))
    found: list[Experiment] = []
    for head in plan.heads:
        features = extract(_firth_data.backbone_name(plan.backbone, inputs.kind, head))
        if head != "dc":
            found += _firth_experiments.of_head(plan, head, features, None)
        elif features.base and features.test.examples.min() >= 0:
            base = firth.base_statistics([rows.to(run.device) for rows in features.base()])
            found += [
                each for name in ("dc", "dc_plain") for each in _firth_experiments.of_head(plan, name, features, base)
            ]
        else:
            reason = "Distribution Calibration needs base classes, and features that are not negative"
            if plan.head:
                raise ParameterError(f"head=dc is not allowed on {features.test.source}. {reason}.")
            run.notice(f"The head dc is left out, and `n_samples` has no effect. {reason}.")
    if plan.imbalanced and {"linear", "mlp"} & {*plan.heads} and all(each.balanced for each in found):
        run.notice("imbalanced=True has no effect, since it needs 16 validation and 16 test classes of 17 examples.")
    return found


def mini_experiments(run: Run, plan: Plan) -> list[MiniExperiment]:
    """What to fit on the shipped features of mini-ImageNet."""
    found = [each for kind in _firth_mini.kinds(plan) for each in _firth_mini.experiments(plan, kind)]
    for source in dict.fromkeys(each.features.test.source for each in found):
        run.uses(source, _mini_features.fingerprint())
    return found


def shipped_choice(plan: Plan, experiment: Experiment) -> dict[str, Fit] | None:
    """The fits that the shipped run chose on validation classes, if it fitted this very head."""
    if not _firth_stored.is_as_shipped(plan, experiment):
        return None
    table = _firth_stored.table("metrics", [experiment])
    if table.empty:
        return None
    is_same = (table[list(experiment.key)] == pd.Series(experiment.key)).all(axis=1)
    rows = table[is_same & (table.against == "none")]
    return {row.penalty: Fit.of(row.penalty, row.coefficient, row.step) for row in rows.itertuples()} or None


def add_result(
    run: Run, plan: Plan, experiment: Experiment, chosen: Mapping[str, Fit], scores: Mapping[str, Tensor]
) -> list[dict[str, Any]]:
    """Make an experiment's claims, and return a row for each gain: over the plain head, and over a tuned step.

    `scores` holds test accuracies (episode,) under "none" and under each kind of fit that `chosen` names.
    """
    if experiment.plan is not plan:
        raise OutOfOrder("These experiments belong to an earlier run. Run all the cells below `open_run` again.")
    _add_claims(run, experiment, "lam", chosen["lam"], scores)
    if "l2" in chosen and isinstance(experiment, MiniExperiment) and experiment.kind == "authors":
        _add_claims(run, experiment, "l2", chosen["l2"], scores)

    pairs = [(kind, "none") for kind in chosen]
    pairs += [(kind, "step") for kind in ("lam", "both") if kind in chosen and "step" in chosen]
    return [
        {
            **experiment.key,
            "penalty": kind,
            **chosen[kind].columns,
            "against": against,
            "episodes": len(scores[against]),
            "before": scores[against].mean().item(),
            **estimate(scores[kind] - scores[against])._asdict(),
        }
        for kind, against in pairs
    ]


def _add_claims(run: Run, experiment: Experiment, kind: str, fit: Fit, scores: Mapping[str, Tensor]) -> None:
    plan = experiment.plan
    as_authors = not (plan.n_epochs or plan.lr or plan.batch_size)
    as_authors &= isinstance(experiment, MiniExperiment) or plan.n_samples == _PARAMETERS["n_samples"].default

    if shipped_choice(plan, experiment):
        suffix, how = "", "chosen on validation classes by the shipped run"
    elif kind == "lam" and len(plan.lam or []) == 1:
        suffix, how = f"@{plan.profile}", "as given"
    else:
        suffix, how = f"@{plan.profile}", f"chosen on {sum(experiment.batch_sizes('validation')):,} validation episodes"
    outcome = _firth_claims.Outcome(
        experiment, scores["none"], scores[kind], sum(fit.penalty), how, suffix, as_authors, is_l2=kind == "l2"
    )
    for claim in _firth_claims.claims_of(outcome):
        run.add_claim(claim)


def show_extractions(run: Run) -> None:
    """Draw five test classes of mini-ImageNet under each way to extract their features."""
    caption = "The features of the same images from five test classes, through the same ResNet-10."
    run.figure("mini_extractions", _firth_figures.extractions(), caption)


def show_answer(run: Run, plan: Plan, kind: str, found: Sequence[MiniExperiment], results: pd.DataFrame) -> None:
    """Draw the gains on one kind of mini-ImageNet features, and say what they show."""
    found = [each for each in found if each.kind == kind]
    if not found:
        print(f'This run leaves these features out. To fit them, set mini = "{kind}".')
        return
    yours, shipped = results[results.features == kind], _firth_stored.whole_kind(kind)
    if shipped.empty or not all(shipped_choice(plan, each) for each in found):
        table, beside, whose = yours, yours[:0], "in this run"
    else:
        table, beside, whose = shipped, yours, "in the kit's full run"
    answer = "" if plan.profile == "smoke" else f"{_firth_answers.answer(kind, table)} "
    caption = f"{answer}Gains on mini-ImageNet {whose}, with 95% intervals."
    run.figure(f"mini_{kind}", _firth_figures.mini_gains(kind, table, beside), caption)
    run.save_table(f"mini_{kind}", table.assign(whose=whose))


def show_gains(run: Run, plan: Plan, found: Sequence[Experiment], results: pd.DataFrame) -> None:
    """Draw this run's gains, beside the stored ones of the shipped runs if those had the same images."""
    if not found:
        return
    table = results.assign(whose="")
    if _firth_stored.applies(plan, found):
        stored = _firth_stored.table("metrics", found).assign(whose=" (shipped)")
        table = pd.concat([stored, results.assign(whose=" (yours)")], ignore_index=True)
    for name, (figure, heads) in _firth_figures.gains(table).items():
        run.figure(name, figure, f"{name.replace('_', ' ').capitalize()} ({heads}), with 95% intervals.")


def show_search(run: Run, plan: Plan, found: Sequence[Experiment], search: Sequence[Mapping[str, Any]]) -> None:
    """Save this run's gains on the validation classes, and draw Firth's: these, or without any the shipped runs'."""
    table, whose = pd.DataFrame(search), "in this run"
    if search:
        run.save_table("validation", table)
    elif found and _firth_stored.applies(plan, found):
        table, whose = _firth_stored.table("validation", found), "from the stored tables of the shipped runs"
    else:
        return
    kinds = table.features.fillna("") if "features" in table else [""] * len(table)
    for kind, rows in table.groupby(np.asarray(kinds), sort=False):
        if figure := _firth_figures.search(rows):
            name, where = (f"mini_{kind}_", f" of mini-ImageNet ({FEATURE_NAMES[kind]})") if kind else ("", "")
            run.figure(f"{name}gain_against_lambda", figure, f"Firth's gain on the validation classes{where}, {whose}.")


def to_control(plan: Plan, found: Sequence[Experiment]) -> list[Experiment]:
    """The experiments whose controls this run fits: the widest few-shot ones, unless the shipped runs did just that."""
    widest = {
        (each.head, each.n_shot): each for each in found if each.head in ("linear", "cosine") and each.n_shot <= 5
    }
    is_stored = all(shipped_choice(plan, each) for each in found)
    return [] if is_stored else list(widest.values())


def show_controls(run: Run, plan: Plan, found: Sequence[Experiment], scores: Mapping[str, pd.DataFrame]) -> None:
    """Save and draw each experiment's accuracies (episode, control). Without any, draw the shipped runs'."""
    rows = [
        {"setting": name, "fit": fit, "accuracy": column.mean(), **estimate(column - table["no penalty"])._asdict()}
        for name, table in scores.items()
        for fit, column in table.items()
    ]
    controlled = [each for each in found if each.head in ("linear", "cosine")]
    if rows:
        table, whose = pd.DataFrame(rows), "in this run"
        run.save_table("controls", table)
    elif controlled and _firth_stored.applies(plan, found):
        table, whose = _firth_stored.table("controls", controlled), "from the stored tables of the shipped runs"
    else:
        return
    figure = charts.estimates_by_name(table, "fit", "gain over no penalty, points", panel="setting", digits=2)
    run.figure("controls", figure, f"The controls on paired test episodes, {whose}.")
