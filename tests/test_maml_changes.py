"""MAML with a loss, an inner update or images of one's own."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fslkit import maml
from fslkit.datasets.episodes import Episodes
from fslkit.maml import networks

pytestmark = pytest.mark.filterwarnings("error:.*(unchecked|finite differences|runs uncompiled|target size)")

INNER_LR = 0.1


def regression(*target_shape):
    support, query = torch.randn(2, 3, 5, 2, dtype=torch.float64)
    support_targets, query_targets = 3 * torch.randn(2, 3, 5, *target_shape, dtype=torch.float64)
    return Episodes(support, support_targets, query, query_targets)


def regressor(*shape):
    return nn.Sequential(
        nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, torch.Size(shape).numel()), nn.Unflatten(1, shape)
    ).double()


def assert_matches_sgd(model, batch, outer_loss, inner_loss=None, chunk_sizes=(1, 3), **sgd):
    """The scores and meta-gradient after three steps are those of `torch.optim.SGD`, by finite differences."""
    direction = [torch.randn_like(weight) for weight in model.network.parameters()]

    def losses(distance):
        for episode in batch.unbind():
            network = copy.deepcopy(model.network)
            for weight, each in zip(network.parameters(), direction, strict=True):
                weight.data += distance * each
            optimiser = torch.optim.SGD(network.parameters(), INNER_LR, **sgd)
            for _ in range(3):
                optimiser.zero_grad()
                (inner_loss or outer_loss)(network(episode.support), episode.support_labels).backward()
                optimiser.step()
            yield outer_loss(network(episode.query), episode.query_labels).item()

    expected_slope = (sum(losses(1e-6)) - sum(losses(-1e-6))) / 2e-6
    for chunk_size in chunk_sizes:
        scores = maml.MetaGradient(model, 3, chunk_size, check=chunk_size > 1)(batch)
        slope = sum(
            (weight.grad * each).sum() for weight, each in zip(model.network.parameters(), direction, strict=True)
        )
        assert slope.item() == pytest.approx(expected_slope, rel=1e-5)
        assert scores.query_loss.tolist() == pytest.approx(list(losses(0)))
        assert maml.evaluate(model, batch, [0, 3], chunk_size).query_loss[:, 1].tolist() == pytest.approx(
            list(losses(0))
        )
    return scores


@pytest.mark.parametrize(("output_shape", "target_shape"), [((1,), ()), ((1,), (1,)), ((3,), (3,)), ((2, 3), (2, 3))])
def test_regression_takes_targets_of_any_shape(output_shape, target_shape):
    model, batch = maml.MAML(regressor(*output_shape), INNER_LR, loss=F.mse_loss), regression(*target_shape)
    scores = assert_matches_sgd(model, batch, lambda outputs, y: (outputs.flatten() - y.flatten()).square().mean())
    assert batch.n_way == 0 and scores.query_accuracy.isnan().all() and scores.support_accuracy.isnan().all()
    support, targets, query, _ = batch.unbind()[0]
    assert next(model.predict(support, targets, query[:1], [1], 0))[1].shape == (1, *output_shape)


@pytest.mark.parametrize(
    ("n_outputs", "loss"),
    [
        (2, lambda outputs, y: ((outputs[:, 0] - y).square() / outputs[:, 1].exp() + outputs[:, 1]).mean() / 9),
        (1, lambda outputs, y: F.huber_loss(outputs[:, 0], y)),
    ],
)
def test_a_loss_of_ones_own_gets_outputs_and_targets_as_they_are(n_outputs, loss):
    assert_matches_sgd(maml.MAML(regressor(n_outputs), INNER_LR, loss=loss), regression(), loss)


def test_a_loss_may_be_a_module_and_classes_keep_their_accuracy():
    batch, loss = regression(), nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]).double())
    batch = batch._replace(
        support_labels=(batch.support_labels > 0).long(), query_labels=(batch.query_labels > 0).long()
    )
    model = maml.MAML(regressor(2), INNER_LR, loss=loss)
    assert_matches_sgd(model, batch, loss)
    right = model.network(batch.query[0]).argmax(1) == batch.query_labels[0]
    assert maml.evaluate(model, batch, [0]).query_accuracy[0, 0] == 100 * right.float().mean()


def test_one_traced_regression_serves_every_batch():
    model = maml.MAML(nn.Linear(2, 1).double(), INNER_LR, loss=nn.MSELoss())
    compiled = maml.MetaGradient(model, 1, chunk_size=3, traced=True)
    compiled(regression())
    batch = Episodes(*(10 * part for part in regression()))
    compiled(batch)
    found = model.network.weight.grad
    maml.MetaGradient(model, 1)(batch)
    torch.testing.assert_close(found, model.network.weight.grad)
    assert len(compiled._programs) == 1


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (maml.MAML, {}, "loss=F.mse_loss"),
        (maml.MAML, {"loss": nn.CrossEntropyLoss()}, "loss=F.mse_loss"),
        (maml.MAML, {"loss": nn.MSELoss(reduction="none")}, "one number"),
        (maml.MAML, {"loss": lambda outputs, y: (outputs - y).square().mean()}, r"broadcasts outputs \(5, 1\)"),
        (
            maml.MAML,
            {"loss": lambda outputs, y: (outputs[:, 0] * outputs.data[:, 0] - y).mean()},
            "contradict.*or the loss",
        ),
        (maml.ProtoMAML, {"loss": F.mse_loss}, "class labels"),
    ],
)
def test_a_loss_that_would_mislead_is_refused(kind, options, message):
    with pytest.raises(ValueError, match=message):
        maml.MetaGradient(kind(regressor(1), INNER_LR, **options), 1)(regression())


def test_a_subclass_changes_the_inner_update_and_carries_its_state():
    class Momentum(maml.MAML):
        def inner_update(self, weights, gradients, step):
            if step > 1:
                gradients = {name: 0.9 * weights[f"velocity.{name}"] + gradients[name] for name in gradients}
            velocities = {f"velocity.{name}": velocity for name, velocity in gradients.items()}
            return super().inner_update(weights, gradients, step) | velocities

    assert_matches_sgd(Momentum(regressor(1), INNER_LR, loss=F.mse_loss), regression(1), F.mse_loss, momentum=0.9)


SCHEDULE = {"scale": 1.0}


def scheduled(model, weights, episode, n_steps):
    outputs = model.query_outputs(weights, episode)
    return SCHEDULE["scale"] * model.gain * F.mse_loss(outputs, episode.query_labels), outputs


@pytest.mark.parametrize("where", ["variable", "attribute"])
def test_a_value_that_changes_in_training_is_not_frozen_by_tracing(where, monkeypatch):
    model, batch = maml.MAML(regressor(1), INNER_LR).using(scheduled), regression(1)
    model.gain = 1.0
    meta_gradient = maml.MetaGradient(model, 1, chunk_size=3, traced=True)
    before = meta_gradient(batch).query_loss
    monkeypatch.setitem(*((SCHEDULE, "scale") if where == "variable" else (vars(model), "gain")), 2.0)
    with pytest.warns(UserWarning, match="has changed"):
        torch.testing.assert_close(meta_gradient(batch).query_loss, 2 * before)


def test_a_subclass_changes_the_inner_loss_alone():
    class Robust(maml.MAML):
        def inner_loss(self, outputs, targets):
            return F.huber_loss(outputs, targets)

    assert_matches_sgd(Robust(regressor(1), INNER_LR, loss=F.mse_loss), regression(1), F.mse_loss, F.huber_loss)


@pytest.mark.parametrize(("stop", "cause"), [("detach", "detach"), ("item", "treats something as a constant")])
def test_an_update_that_stops_a_gradient_trains_with_one_warning(stop, cause):
    class Normalised(maml.MAML):
        def inner_update(self, weights, gradients, step):
            scaled = {name: each / getattr(each.norm(), stop)() for name, each in gradients.items()}
            return super().inner_update(weights, scaled, step)

    meta_gradient = maml.MetaGradient(Normalised(regressor(1), INNER_LR, loss=F.mse_loss), 1)
    with pytest.warns(UserWarning, match=f"differs from finite differences.*{cause}") as caught:
        meta_gradient(regression(1))
        meta_gradient(regression(1))
    assert len(caught) == 1


def test_a_model_is_scored_by_the_loss_that_is_asked_for():
    model, batch = maml.MAML(regressor(1), INNER_LR, loss=F.l1_loss), regression(1)
    _, outputs = next(model.predict(*batch.unbind()[0][:3], [2], 0))
    found = maml.evaluate(model, batch, [2], loss=F.mse_loss).query_loss[0, 0]
    torch.testing.assert_close(found, (outputs - batch.query_labels[0]).square().mean())


@pytest.mark.parametrize("body", networks.BODIES.values())
@pytest.mark.parametrize("size", [17, 32, 50])
def test_a_body_reads_every_channel_at_any_size(body, size):
    network, n_features = body(n_channels=3, size=size)
    images = torch.rand(2, 3, size, size, requires_grad=True)
    features = network(images)
    features.square().sum().backward()
    assert features.shape == (2, n_features) and images.grad.abs().sum((0, 2, 3)).all()


def test_a_body_refuses_other_channels_and_too_small_a_size():
    with pytest.raises(ValueError, match=r"\(2, 3, 28, 28\).*n_channels=3"):
        networks.study_body()[0](torch.rand(2, 3, 28, 28))
    with pytest.raises(ValueError, match="size=16 is too small"):
        networks.study_body(size=16)
