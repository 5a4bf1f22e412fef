"""A reproducibility kit for few-shot learning. The notebooks hold the methods; this package backs them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fslkit.firth.classifier import FirthClassifier
    from fslkit.firth.classifier_cv import FirthClassifierCV
    from fslkit.runs.opening import open_run

__all__ = ["FirthClassifier", "FirthClassifierCV", "open_run"]
_MODULES = {
    "FirthClassifier": "fslkit.firth.classifier",
    "FirthClassifierCV": "fslkit.firth.classifier_cv",
    "open_run": "fslkit.runs.opening",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `fslkit --help` need not wait for torch."""
    if name not in _MODULES:
        raise AttributeError(f"module 'fslkit' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)
