"""Calibrate a classifier on its own examples. Each is held out in turn, and scored by a fit to the others.

The temperature is the factor from scores to logits. An image whose likeness is below the threshold may be rejected.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy import stats
from torch import Tensor

from fslkit.apply.predict import discriminant
from fslkit.apply.predict.discriminant import Discriminant, Settings

MAX_SINGLY = 200  # more examples than this are held out in folds
N_FOLDS = 10
REJECTED_SHARE = 0.09  # of the images that do belong to a class

_N_CUTS = 10  # the ways in which large classes are cut to the size of the smallest
_PRIOR_SPREAD = 0.4  # of the logarithm of the temperature
_LABEL_NOISE = 0.01  # the share of examples taken to be mislabelled, so that a single one cannot set the temperature


class Calibrated(NamedTuple):
    """A classifier with the temperature and threshold that suit its held-out examples."""

    discriminant: Discriminant
    temperature: float
    threshold: float  # of the likeness; NaN if no example could be held out
    rows: Tensor  # (held out,): the examples that are not alone in their class
    held_out: Tensor  # (held out, class): their probabilities

    def predict(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Probabilities (row, class), and whether each row is like none of the classes (row,)."""
        embedded = self.discriminant.embed(features)
        probabilities = (self.temperature * self.discriminant.scores(embedded)).softmax(1)
        return probabilities, self.discriminant.likeness(embedded) < self.threshold


def fit(features: Tensor, labels: Tensor, settings: Settings) -> Calibrated:
    """Fit to features (row, feature) and labels (row,), among which is every class from 0 up."""
    counts = labels.bincount()
    rows = (counts[labels] > 1).nonzero()[:, 0]
    scores, likeness = _score_held_out(features, labels, rows, settings)
    temperature = _temperature(scores, labels[rows], settings.temperature)
    threshold = _threshold(likeness)

    # Most held-out examples come from the large classes. A small class matches its own images less closely.
    if counts.max() >= 2 * counts.min():
        threshold = min(threshold, _threshold(_likeness_if_small(features, labels, settings)))
    fitted = discriminant.fit(features, labels, settings)
    return Calibrated(fitted, temperature, threshold, rows, (temperature * scores).softmax(1))


def _score_held_out(features: Tensor, labels: Tensor, rows: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """Scores (held out, class) and likeness (held out,) of these rows."""
    scores = torch.zeros(len(labels), int(labels.max()) + 1, dtype=torch.float64)
    likeness = torch.zeros(len(labels), dtype=torch.float64)
    n_folds = len(rows) if len(rows) <= MAX_SINGLY else N_FOLDS
    by_class = rows[labels[rows].argsort(stable=True)]  # dealt out in turn, so that no fold takes a whole class
    for fold in range(n_folds):
        out = torch.isin(torch.arange(len(labels)), by_class[fold::n_folds])
        others = discriminant.fit(features[~out], labels[~out], settings)
        embedded = others.embed(features[out])
        scores[out], likeness[out] = others.scores(embedded), others.likeness(embedded)
    return scores[rows], likeness[rows]


def _likeness_if_small(features: Tensor, labels: Tensor, settings: Settings) -> Tensor:
    """The likeness (row,) of the examples left over when every class is cut to the size of the smallest."""
    counts = labels.bincount()
    place_in_class = F.one_hot(labels).cumsum(0)[range(len(labels)), labels] - 1
    found = []
    for cut in range(min(_N_CUTS, int(counts.max() // counts.min()))):
        kept = (place_in_class - cut * counts.min()) % counts[labels] < counts.min()
        small = discriminant.fit(features[kept], labels[kept], settings)
        found.append(small.likeness(small.embed(features[~kept])))
    return torch.cat(found)


def _temperature(scores: Tensor, labels: Tensor, prior: float) -> float:
    """The factor from scores (row, class) to logits: the posterior mean of its logarithm, under a normal prior."""
    log_ratios = torch.linspace(-4, 2, 61, dtype=torch.float64)
    right = torch.stack([(prior * each.exp() * scores).softmax(1).gather(1, labels[:, None]) for each in log_ratios])
    likelihoods = (1 - _LABEL_NOISE) * right[..., 0] + _LABEL_NOISE / scores.shape[1]  # (candidate, row)
    log_posterior = likelihoods.log() @ _evidence(labels, scores.shape[1]) - (log_ratios / _PRIOR_SPREAD) ** 2 / 2
    return prior * math.exp(log_posterior.softmax(0) @ log_ratios)


def _evidence(labels: Tensor, n_classes: int) -> Tensor:
    """Weights (row,) under which no class counts for more than the median one. New images may be of any class."""
    counts = labels.bincount(minlength=n_classes).clamp_min(1).double()
    return (counts.quantile(0.5) / counts).clamp_max(1)[labels]


def _threshold(likeness: Tensor) -> float:
    """The lower end of a prediction interval for a new image's likeness. With few examples it is cautious."""
    n = len(likeness)
    if n < 2:
        return math.nan
    return float(likeness.mean() + stats.t.ppf(REJECTED_SHARE, n - 1) * likeness.std() * math.sqrt(1 + 1 / n))
