"""The tables of the shipped Firth runs, and when they stand in for a run's own work."""

from collections.abc import Iterable, Sequence

import pandas as pd

from fslkit import _files
from fslkit.datasets import shipped_features
from fslkit.protocols import _firth_data, _firth_experiments, _firth_mini
from fslkit.protocols._firth_experiments import Experiment
from fslkit.protocols._firth_mini import MiniExperiment
from fslkit.runs import storage
from fslkit.runs.opening import Plan

# While these parameters are as in the shipped runs, so are the best coefficients.
_AS_SHIPPED = dict.fromkeys(["rival", "lam", "n_epochs", "lr", "batch_size", "n_validation"]) | {
    "l2": _firth_experiments.L2_GRID
}
_AS_SHIPPED_ON_CIFAR_FS = _AS_SHIPPED | {
    "backbone": None,
    "backbone_steps": 0,
    "image_size": shipped_features.IMAGE_SIZE,
    "n_samples": _firth_experiments.N_SAMPLES,
}
_WITHOUT_STEPS = {"step": 1.0, "against": "none"}  # for a table that tunes no step


def applies(plan: Plan, found: Sequence[Experiment]) -> bool:
    """Whether this is a short run, on the images of the shipped ones."""
    return plan.profile in ("quick", "saved") and all(_has_same_images(plan, each) for each in found)


def is_as_shipped(plan: Plan, experiment: Experiment) -> bool:
    """Whether a shipped run would have chosen from the same fits on the same features."""
    usual = _AS_SHIPPED if isinstance(experiment, MiniExperiment) else _AS_SHIPPED_ON_CIFAR_FS
    return applies(plan, [experiment]) and all(getattr(plan, name) == value for name, value in usual.items())


def table(name: str, found: Sequence[Experiment]) -> pd.DataFrame:
    """The table of this name, from the shipped runs of these experiments' heads."""
    return _joined(name, dict.fromkeys(each.shipped_run for each in found))


def whole_kind(kind: str) -> pd.DataFrame:
    """The test gains of every head on one kind of mini-ImageNet features."""
    return _joined("metrics", (f"mini.{kind}.{head}" for head in _firth_mini.HEADS[kind]))


def _joined(name: str, runs: Iterable[str]) -> pd.DataFrame:
    tables = [storage.shipped_table(f"firth/{run}/{name}") for run in runs if (_files.RESULTS / "firth" / run).exists()]
    joined = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
    return joined.assign(**{column: value for column, value in _WITHOUT_STEPS.items() if column not in joined})


def _has_same_images(plan: Plan, experiment: Experiment) -> bool:
    on_cifar_fs = (
        experiment.features.test.source.startswith("CIFAR-FS through") and plan.dataset in _firth_data.DATASETS
    )
    return on_cifar_fs or isinstance(experiment, MiniExperiment)
