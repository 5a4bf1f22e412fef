"""ALPaCA in the user's own units, with a learned noise and hazard, and the file that holds it."""

import math
from pathlib import Path

import torch
from torch import Tensor, nn

from fslkit import _files
from fslkit.moca import ALPaCA, Predictive, filter_step, run_filter
from fslkit.moca.filter import Step
from fslkit.moca.layers import mlp, with_width
from fslkit.runs import models, storage

_WIDTH = 64  # of the encoder's hidden layers
_FIRST_HAZARD = 0.05
_FIRST_NOISE = 0.5  # a standard deviation, as a share of the target's own


class Model(nn.Module):
    """A `moca.Learner` for y = m(x) + Kᵀφ(x) + noise, where each task has its own K. It works in float64, on the CPU.

    Inputs are (stream, n_inputs), and labels (stream, n_targets). The mean m and the features φ are a linear map of x
    plus a small network, so training starts from Bayesian linear regression.
    """

    x_mean: Tensor
    x_scale: Tensor
    y_mean: Tensor
    y_scale: Tensor

    def __init__(self, n_inputs: int, n_targets: int, n_features: int):
        super().__init__()
        self.sizes = {"n_inputs": n_inputs, "n_targets": n_targets, "n_features": n_features}
        self.columns: dict[str, list[str]] = {}  # the names of "x" and of "y", if it was trained on data frames
        for name, width in (("x", n_inputs), ("y", n_targets)):
            self.register_buffer(f"{name}_mean", torch.zeros(width))
            self.register_buffer(f"{name}_scale", torch.ones(width))
        self.linear = nn.Linear(n_inputs, n_features + n_targets)
        self.network = mlp(n_inputs, _WIDTH, _WIDTH, n_features + n_targets)
        self.alpaca = ALPaCA(nn.Identity(), n_features, n_targets, noise=1.0)  # it sees labels in units of the noise
        self.log_deviation = nn.Parameter(torch.full([n_targets], math.log(_FIRST_NOISE)))
        self.hazard_logit = nn.Parameter(torch.tensor(_FIRST_HAZARD).logit())
        self.double()

    @property
    def hazard(self) -> float:
        """The learned chance that a point starts a new task."""
        return self.hazard_logit.sigmoid().item()

    @property
    def noise(self) -> Tensor:
        """The learned variance of each target's noise (n_targets,), in the target's units."""
        return self._deviation().detach().square()

    def prior(self, n_streams: int, generator: torch.Generator) -> Tensor:
        return self.alpaca.prior(n_streams, generator)

    def predict(self, states: Tensor, x: Tensor) -> Predictive:
        """Predictions are (stream, run_length, n_targets, 2): a mean and a variance, in the targets' units."""
        features, centre = self._encode(self._inputs(x))
        mean, variance = self.alpaca.predict(states, features).predictions.unbind(-1)
        deviation = self._deviation()
        return Predictive(torch.stack([centre[:, None] + deviation * mean, deviation**2 * variance], -1), states)

    def log_likelihood(self, predictions: Tensor, y: Tensor) -> Tensor:
        return self.alpaca.log_likelihood(predictions, self._targets(y))

    def update(self, states: Tensor, x: Tensor, y: Tensor) -> Tensor:
        features, centre = self._encode(self._inputs(x))
        return self.alpaca.update(states, features, (self._targets(y) - centre) / self._deviation())

    def losses(self, x: Tensor, y: Tensor, n_hypotheses: int | None = None, step: Step = filter_step) -> Tensor:
        """-log p(y_t | x_t and all earlier points) as (stream, t), for x and y as (stream, t, column).

        It is `run_filter` on this model, but encodes every point at once. A point with a NaN label has a loss of 0.
        """
        features, centre = self._encode(x)
        is_missing = y.isnan().any(2, keepdim=True)
        residuals = ((y.nan_to_num() - centre) / self._deviation()).masked_fill(is_missing, math.nan)
        hazard = self.hazard_logit.sigmoid()
        trace = run_filter(self.alpaca, features, residuals, hazard, torch.Generator(), step, n_hypotheses)
        return trace.losses() + self._deviation().log().sum() * ~is_missing[..., 0]  # the change of units

    def _deviation(self) -> Tensor:
        return self.y_scale * self.log_deviation.exp()

    def _encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The features (..., n_features) and the mean (..., n_targets) of inputs (..., n_inputs)."""
        standard = (x - self.x_mean) / self.x_scale
        outputs = self.linear(standard) + self.network(standard)
        features, centre = outputs.split([self.sizes["n_features"], self.sizes["n_targets"]], -1)
        # ALPaCA's prior is a multiple of the noise. This keeps it as broad while the noise is learned.
        return features / self.log_deviation.mean().exp(), self.y_mean + self.y_scale * centre

    def _inputs(self, x: Tensor) -> Tensor:
        return with_width(x, self.sizes["n_inputs"], "input", "n_inputs").double()

    def _targets(self, y: Tensor) -> Tensor:
        return with_width(y, self.sizes["n_targets"], "target", "n_targets").double()


def save(model: Model, path: Path | str) -> None:
    """Write the model, with its columns, scales, noise and hazard. It replaces no file but its own earlier one."""
    path = Path(path).expanduser()
    with _files.claim_outputs("sequences.save", path):
        about = {"sequences": model.sizes, "columns": model.columns}
        storage.save(path, {"state": dict(model.state_dict()), "about": about})


def load(path: Path | str) -> Model:
    """Read what `save` wrote. It runs no code from the file."""
    content = storage.load(Path(path).expanduser())
    if "sequences" not in content.get("about", {}):
        raise ValueError(f"{path} is not a model from sequences.save.")
    weights = storage.Weights(content["state"], content["about"])
    model = models.loaded(weights, lambda about: Model(**about["sequences"]), torch.device("cpu"))
    model.columns = weights.about["columns"]
    return model
