"""A reproducibility kit for few-shot learning. The notebooks tell the stories; this package backs them."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fslkit.firth.classifier import FirthClassifier

__all__ = ["FirthClassifier"]


def __getattr__(name: str) -> Any:
    """Import on first use, so that `fslkit --help` need not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'fslkit' has no attribute {name!r}")
    from fslkit.firth.classifier import FirthClassifier

    return FirthClassifier
