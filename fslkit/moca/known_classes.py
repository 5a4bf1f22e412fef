"""The kit's own learner for streams whose tasks keep drawing on one pool of classes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fslkit.moca.filter import Predictive
from fslkit.moca.layers import ModuleWithSettings


class KnownClasses(ModuleWithSettings):
    """A `Learner` whose prior is a learned pool of Gaussian classes. A task gives each label to one of them.

    It is PCOC with a mixture in place of the one Gaussian prior. A state holds, for each label, the log-posterior over
    the pool. A point comes from its label's class, or with a small learned chance from any class, so that one stray
    point does not end a task. Inputs are (stream, n_features), and labels are class numbers (stream,).
    """

    settings = ("n_way",)

    def __init__(self, n_features: int, n_classes: int, n_way: int = 2):
        super().__init__()
        self.n_way = n_way
        self.means = nn.Parameter(torch.randn(n_classes, n_features))
        # A class's precision matrix is UUᵀ, for the Cholesky factor U = triu(root).
        self.roots = nn.Parameter(torch.eye(n_features).repeat(n_classes, 1, 1))
        self.logits = nn.Parameter(torch.zeros(n_classes))  # of the prior over the pool
        self.stray = nn.Parameter(torch.tensor(-3.0))  # the logit of the probability that a point is an outlier

    @torch.no_grad()
    def cluster(self, x: Tensor, seed: int) -> None:
        """Start the pool from a Gaussian mixture of the inputs (point, feature). It uses no label and no switch."""
        from sklearn.mixture import GaussianMixture  # slow to import, and seldom needed

        mixture = GaussianMixture(len(self.means), random_state=seed).fit(x.cpu().double().numpy())
        self.means.copy_(torch.from_numpy(mixture.means_))
        self.roots.copy_(torch.from_numpy(mixture.precisions_cholesky_))
        self.logits.copy_(torch.from_numpy(mixture.weights_).log())

    def prior(self, n_streams: int, generator: torch.Generator) -> Tensor:
        """The pool's logits for each label, as (stream, 1, n_way · n_classes)."""
        return self.logits.repeat(self.n_way).expand(n_streams, 1, -1)

    def predict(self, states: Tensor, x: Tensor) -> Predictive:
        """Predictions are log-probabilities (stream, run_length, n_way)."""
        log_posterior = states.unflatten(2, (self.n_way, -1)).log_softmax(-1)  # (stream, run_length, n_way, n_classes)
        log_x_given_label = (log_posterior + self._log_density(x)[:, None, None]).logsumexp(-1)
        log_joint = log_x_given_label - math.log(self.n_way)  # the labels are equally likely
        return Predictive(log_joint.log_softmax(-1), log_posterior.flatten(2), log_x=log_joint.logsumexp(-1))

    def log_likelihood(self, predictions: Tensor, y: Tensor) -> Tensor:
        """The log-probability of the true label y (stream,), as (stream, run_length)."""
        return predictions.take_along_dim(y.long()[:, None, None], -1)[..., 0]

    def update(self, states: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Bayes' rule over the pool, for the label y alone. `predict` normalises the result."""
        one_hot = F.one_hot(y.long(), self.n_way)
        by_label = one_hot[..., None] * self._log_density(x)[:, None]  # (stream, n_way, n_classes)
        return states + by_label.flatten(1)[:, None]

    def _log_density(self, x: Tensor) -> Tensor:
        """log p(x | its label has this class) as (stream, n_classes), up to a constant."""
        whitened = (x - self.means[:, None]) @ self.roots.triu()  # (n_classes, stream, n_features)
        log_determinant = self.roots.diagonal(0, 1, 2).abs().log().sum(1)
        log_gaussian = log_determinant - 0.5 * whitened.square().sum(2).T
        log_mixture = (log_gaussian + self.logits.log_softmax(0)).logsumexp(1, keepdim=True)

        log_inlier = log_gaussian + F.logsigmoid(-self.stray)
        log_outlier = log_mixture + F.logsigmoid(self.stray)
        return torch.logaddexp(log_inlier, log_outlier)
