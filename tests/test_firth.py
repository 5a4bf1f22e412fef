import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fslkit import firth
from fslkit.datasets.episodes import EpisodeSampler
from fslkit.datasets.images import Classes
from fslkit.firth import heads
from fslkit.firth.loss import logit_gradient

LOGITS, LABELS = torch.tensor([[2, 0, -1], [0.5, 0.5, 1.5]], dtype=torch.float64), torch.tensor([0, 1])


def test_loss_and_gradient_have_their_worked_values():
    logits = LOGITS.clone().requires_grad_()
    assert firth.firth_loss(logits, LABELS, 0).item() == pytest.approx(0.8606453667, abs=1e-9)
    loss = firth.firth_loss(logits, LABELS, 0.5)
    assert loss.item() == pytest.approx(1.6243013834, abs=1e-9)
    expected = torch.tensor([[0.0495127, 0.0023131, -0.0518258], [0.0756228, -0.4243772, 0.3487543]]).double()
    by_hand = logit_gradient(LOGITS.T, F.one_hot(LABELS, 3).T, 0.5).T / 2
    for gradient in (torch.autograd.grad(loss, logits)[0], by_hand):
        torch.testing.assert_close(gradient, expected, atol=1e-7, rtol=0)


def test_penalty_is_the_fisher_determinant_up_to_a_constant():
    x = torch.tensor([[1.0, 0, 1], [0, 2, 1]]).double()
    fisher = sum(torch.kron(p.diag() - p.outer(p), row.outer(row)) for p, row in zip(LOGITS.softmax(1), x, strict=True))
    log_determinant = torch.linalg.eigvalsh(fisher)[-4:].log().sum().item()
    penalty = (firth.firth_loss(LOGITS, LABELS, 1) - firth.firth_loss(LOGITS, LABELS, 0)).item()
    assert log_determinant == pytest.approx(-2.5721984685, abs=1e-9)
    assert log_determinant == pytest.approx(-6 * penalty + 2 * math.log(3) + 2 * math.log((x @ x.T).det()), abs=1e-9)


def converged(x, labels, lam):
    head = replace(firth.LINEAR, lr=0.2, batch_size=len(x))
    start, orders = torch.zeros(1, labels.max() + 1, x.shape[1]).double(), torch.arange(len(x)).expand(1500, -1)
    return heads.fit(head, x[None], labels[None], start, orders, [firth.Penalty(lam)])[0, 0]


def test_converged_fit_to_independent_rows_has_its_closed_form():
    x, labels = heads.inputs(firth.LINEAR, torch.randn(5, 12).double()), torch.arange(5)
    weights = converged(x, labels, lam=1.0)
    torch.testing.assert_close((x @ weights.T).softmax(1), 0.1 + 0.5 * torch.eye(5).double())
    torch.testing.assert_close(weights.T, math.log(6) * x.pinverse() @ (torch.eye(5).double() - 0.2))


def test_converged_fit_adds_one_half_to_each_cell():
    x = heads.inputs(firth.LINEAR, torch.tensor([[0.0]] * 5 + [[1.0]] * 5).double())
    weights = converged(x, torch.tensor([0] * 6 + [1] * 4), lam=0.2)
    assert (weights[1] - weights[0]).tolist() == pytest.approx([math.log(33), math.log(1 / 11)], abs=1e-6)


def torch_loop(head, features, labels, start, orders, penalty):
    """One episode and one penalty with an ordinary module and optimiser. Returns a function from features to logits."""
    layer = torch.nn.Linear(features.shape[1], len(start), bias=not head.cosine).double()
    layer.weight.data = start[:, : features.shape[1]].clone()
    if head.cosine:
        torch.nn.utils.parametrizations.weight_norm(layer)
    else:
        layer.bias.data.zero_()

    def model(x):
        return head.scale * layer(x / (x.norm(dim=1, keepdim=True) + 1e-5)) if head.cosine else layer(x)

    optimiser = torch.optim.SGD(layer.parameters(), head.lr, head.momentum, head.dampening, head.weight_decay)
    for order in orders:
        for rows in order.split(head.batch_size):
            loss = firth.firth_loss(model(features[rows]), labels[rows], penalty.lam)
            loss += penalty.l2 * torch.cat([weight.flatten() for weight in layer.parameters()]).square().mean()
            optimiser.zero_grad()
            (loss if head.cosine else loss * len(rows) / head.batch_size).backward()
            optimiser.step()
    return model


@pytest.mark.parametrize("head", [firth.LINEAR, firth.COSINE], ids=["linear", "cosine"])
@pytest.mark.parametrize("n_features", [6, 40])
def test_batched_fit_equals_a_torch_loop(head, n_features, generator):
    features, query = torch.randn(2, 2, 15, n_features).double()
    features[:, 1] = features[:, 0]  # a repeated row makes the span smaller than it looks
    labels, orders = torch.arange(3).repeat(2, 5), torch.rand(8, 15).argsort()
    start = heads.initial_weights(head, 2, 3, n_features, generator).double()
    penalties = [firth.Penalty(), firth.Penalty(lam=3), firth.Penalty(l2=30)]
    weights = heads.fit(head, heads.inputs(head, features), labels, start, orders, penalties)
    for episode in range(2):
        for column, penalty in enumerate(penalties):
            model = torch_loop(head, features[episode], labels[episode], start[episode], orders, penalty)
            found = heads.inputs(head, query[episode]) @ weights[episode, column].T
            torch.testing.assert_close(found, model(query[episode]))


@pytest.mark.parametrize("head", [firth.LINEAR, firth.COSINE], ids=["linear", "cosine"])
def test_episodes_are_paired_and_the_heads_learn(head, generator):
    classes = Classes(torch.randn(6, 1, 30) + 1.5 * torch.randn(6, 30, 30), tuple("abcdef"), "clusters")
    episodes = EpisodeSampler(classes, 4, 5, 25).sample(6, generator)
    found = firth.accuracies(replace(head, n_epochs=60), episodes, [firth.Penalty(1), firth.Penalty(1)], generator)
    assert torch.equal(found[:, 0], found[:, 1]) and 45 < found.mean() < 100  # chance is 25


def test_geometric_estimates_have_their_exact_means(generator):
    mle, corrected = firth.geometric_estimates(0.5, 400_000, 10, generator)
    assert mle.mean(0)[[0, 1, 4, 9]].tolist() == pytest.approx([0.693147, 0.613706, 0.549069, 0.524877], abs=2e-3)
    assert corrected.mean(0).tolist() == pytest.approx([0.5] * 10, abs=3e-3)
