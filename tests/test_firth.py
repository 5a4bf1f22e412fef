import itertools
import math
from dataclasses import replace

import literal
import pytest
import torch
import torch.nn.functional as F
from sklearn.exceptions import ConvergenceWarning
from torch.overrides import TorchFunctionMode

from fslkit import FirthClassifier, firth
from fslkit.datasets import cifar_fs
from fslkit.datasets.episodes import EpisodeSampler
from fslkit.datasets.images import Classes
from fslkit.firth import calibration, converged, gradients, heads
from fslkit.firth.loss import soft_counts

LOGITS, LABELS = torch.tensor([[2, 0, -1], [0.5, 0.5, 1.5]], dtype=torch.float64), torch.tensor([0, 1])


def flipped_loss(logits, labels, lam):
    return firth.firth_loss(logits, labels, -lam)


def confidence_loss(logits, labels, lam):
    """It is not linear in log p, so it has no soft targets."""
    return F.cross_entropy(logits, labels) + lam * (logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()


def roundabout_loss(logits, labels, lam):
    """Firth's, in a form whose soft targets go unnoticed."""
    return F.cross_entropy(logits, labels) + lam * (logits.logsumexp(1, keepdim=True) - logits).mean()


def test_loss_and_gradient_have_their_worked_values():
    logits = LOGITS.clone().requires_grad_()
    assert firth.firth_loss(logits, LABELS, 0).item() == pytest.approx(0.8606453667, abs=1e-9)
    loss = firth.firth_loss(logits, LABELS, 0.5)
    assert loss.item() == pytest.approx(1.6243013834, abs=1e-9)
    expected = torch.tensor([[0.0495127, 0.0023131, -0.0518258], [0.0756228, -0.4243772, 0.3487543]]).double()
    by_hand = (1.5 * LOGITS.softmax(1) - soft_counts(F.one_hot(LABELS, 3).double(), 0.5)) / 2
    for gradient in (torch.autograd.grad(loss, logits)[0], by_hand):
        torch.testing.assert_close(gradient, expected, atol=1e-7, rtol=0)


def test_penalty_is_the_fisher_determinant_up_to_a_constant():
    x = torch.tensor([[1.0, 0, 1], [0, 2, 1]]).double()
    fisher = sum(torch.kron(p.diag() - p.outer(p), row.outer(row)) for p, row in zip(LOGITS.softmax(1), x, strict=True))
    log_determinant = torch.linalg.eigvalsh(fisher)[-4:].log().sum().item()
    penalty = (firth.firth_loss(LOGITS, LABELS, 1) - firth.firth_loss(LOGITS, LABELS, 0)).item()
    assert log_determinant == pytest.approx(-2.5721984685, abs=1e-9)
    assert log_determinant == pytest.approx(-6 * penalty + 2 * math.log(3) + 2 * math.log((x @ x.T).det()), abs=1e-9)


def long_sgd(x, labels, lam):
    head = replace(firth.LINEAR, lr=0.2, batch_size=len(x))
    start, orders = torch.zeros(1, x.shape[1] + 1, labels.max() + 1).double(), torch.arange(len(x)).expand(1500, -1)
    return heads.fit(head, x[None], labels, [start], orders, [firth.Fit(lam)], gradients.FIRTH)[0][0, :, 0]


def test_long_sgd_on_independent_rows_has_its_closed_form():
    x, labels = F.pad(torch.randn(5, 12).double(), (0, 1), value=1.0), torch.arange(5)
    weights = long_sgd(x[:, :-1], labels, lam=1.0)
    torch.testing.assert_close((x @ weights).softmax(1), 0.1 + 0.5 * torch.eye(5).double())
    torch.testing.assert_close(weights, math.log(6) * x.pinverse() @ (torch.eye(5).double() - 0.2))


def test_long_sgd_adds_one_half_to_each_cell():
    weights = long_sgd(torch.tensor([[0.0]] * 5 + [[1.0]] * 5).double(), torch.tensor([0] * 6 + [1] * 4), lam=0.2)
    assert (weights[:, 1] - weights[:, 0]).tolist() == pytest.approx([math.log(33), math.log(1 / 11)], abs=1e-6)


HEADS = pytest.mark.parametrize("head", [firth.LINEAR, firth.MLP, firth.COSINE], ids=["linear", "mlp", "cosine"])


@HEADS
@pytest.mark.parametrize("n_features", [6, 40])
def test_batched_fit_equals_a_torch_loop(head, n_features, generator, monkeypatch):
    monkeypatch.setattr(heads, "_TARGETS_AT_ONCE", 1500)  # three epochs
    features, query = torch.randn(2, 2, 15, n_features).double()
    features[:, 1] = features[:, 0]  # a repeated row makes the span smaller than it looks
    labels, orders = torch.tensor([0] * 8 + [1] * 5 + [2] * 2), torch.rand(8, 15).argsort()
    start = [layer.double() for layer in heads.initial_weights(head, 2, 3, n_features, generator)]
    penalties = [{}, *({name: 3} for name in ("lam", "l2", "confidence", "frequency"))]
    fits = [firth.Fit(**penalty, lr_factor=factor) for factor in (1, 3) for penalty in penalties]
    found = heads.logits(head, heads.fit(head, features, labels, start, orders, fits, gradients.FIRTH), query)
    for episode in range(2):
        for column, fit in enumerate(fits):
            own = [layer[episode] for layer in start]
            faster = replace(head, lr=fit.lr_factor * head.lr)
            model = literal.torch_loop(faster, features[episode], labels, own, orders, fit)
            torch.testing.assert_close(found[episode, :, column], model(query[episode]))


@HEADS
@pytest.mark.parametrize(
    ("loss", "same_as"), [(flipped_loss, firth.Fit(lam=-0.5)), (confidence_loss, firth.Fit(confidence=0.5))]
)
def test_sgd_follows_the_loss_that_it_is_given(head, loss, same_as, generator):
    features, labels, orders = torch.randn(2, 15, 6).double(), torch.arange(15) % 3, torch.rand(4, 15).argsort()
    start = [layer.double() for layer in heads.initial_weights(head, 2, 3, 6, generator)]
    fits = [firth.Fit(), firth.Fit(lam=0.5, lr_factor=2)]
    layers = heads.fit(head, features, labels, start, orders, fits, firth.LogitGradient(loss))
    own, faster = [layer[1] for layer in start], replace(head, lr=2 * head.lr)
    model = literal.torch_loop(faster, features[1], labels, own, orders, same_as)
    torch.testing.assert_close(heads.logits(head, layers, features)[1, :, 1], model(features[1]))


def weighted_by_batch(logits, labels, lam):
    shares = (labels[:, None] == labels).double().mean(1)
    return -(logits.log_softmax(1)[torch.arange(len(labels)), labels] / shares**lam).mean()


@pytest.mark.parametrize(
    ("loss", "has_targets"),
    [
        (firth.firth_loss, True),
        (weighted_by_batch, True),
        (lambda logits, labels, lam: firth.firth_loss(logits / 2, labels, lam), False),
        (lambda logits, labels, lam: -lam * logits.log_softmax(0).mean(), False),
        (lambda logits, labels, lam: -lam * logits.log_softmax(1).clamp(min=-1).mean(), False),
        (lambda logits, labels, lam: -(logits.detach().softmax(1) * logits.log_softmax(1)).mean(), False),
        (lambda logits, labels, lam: firth.firth_loss(logits, labels, lam) + logits.square().mean(), False),
    ],
)
def test_a_traced_gradient_is_autograds_and_only_a_loss_linear_in_log_p_has_soft_targets(loss, has_targets):
    logits, labels, lams = torch.randn(2, 3, 5, 4).double(), torch.randint(4, (2, 5)), torch.rand(3).double()
    expected = torch.empty_like(logits)
    for episode, column in itertools.product(range(2), range(3)):
        own = logits[episode, column].clone().requires_grad_()
        expected[episode, column] = torch.autograd.grad(5 * loss(own, labels[episode], lams[column]), own)[0]

    gradient = gradients.LogitGradient(loss)
    gradient(torch.randn_like(logits), labels.flip(0), 2 * lams)  # nothing of the first call may stick
    torch.testing.assert_close(gradient(logits, labels, lams), expected)
    targets = gradient.soft_targets(labels, lams, 4)
    assert (targets is not None) == has_targets
    if has_targets:
        torch.testing.assert_close(logits.softmax(3) * targets.sum(3, keepdim=True) - targets, expected)


def test_a_loss_that_branches_on_lam_is_told_what_to_do():
    def branching(logits, labels, lam):
        return firth.firth_loss(logits, labels, lam if lam > 0 else 0)

    with pytest.raises(RuntimeError, match="torch.where"):
        firth.fit_converged(torch.randn(1, 4, 3), torch.tensor([[0, 0, 1, 1]]), [0, 1], loss=branching)


def test_converged_fits_follow_the_loss_that_they_are_given():
    x, labels = torch.randn(2, 40, 2).double(), torch.randint(3, (2, 40))
    for loss, lam in [(flipped_loss, -0.01), (roundabout_loss, 0.01)]:
        expected = firth.fit_converged(x, labels, [lam], tol=1e-9)
        torch.testing.assert_close(firth.fit_converged(x, labels, [0.01], 1e-9, loss), expected)
        torch.testing.assert_close(firth.fit_small(x, labels, 3, 0.01, loss), firth.fit_small(x, labels, 3, lam))


def test_logits_that_are_not_numbers_count_as_wrong():
    logits = torch.tensor([[math.nan, 0], [1, 0]]).view(1, 2, 1, 2)
    assert heads.percent_correct(logits, torch.tensor([[0, 0]])).item() == 50


def test_episodes_with_other_orders_of_labels_are_refused(generator):
    episodes = EpisodeSampler(clusters(), 2, 1, 1).sample(2, generator)
    with pytest.raises(ValueError, match="same order"):
        firth.accuracies(firth.LINEAR, episodes._replace(support_labels=torch.eye(2).long()), [firth.Fit()], generator)


def clusters(n_features=30):
    examples = torch.randn(6, 1, n_features) + 1.5 * torch.randn(6, 30, n_features)
    return Classes(examples, tuple("abcdef"), "clusters")


@HEADS
def test_episodes_are_paired_whatever_the_chunks_and_the_heads_learn(head, monkeypatch):
    episodes, head = EpisodeSampler(clusters(), 4, 5, 25).sample(3, torch.Generator()), replace(head, n_epochs=60)
    found = firth.accuracies(head, episodes, [firth.Fit(1), firth.Fit(1)], torch.Generator())
    assert torch.equal(found[:, 0], found[:, 1]) and 45 < found.mean() < 100  # chance is 25
    monkeypatch.setitem(heads.CHUNK, "cpu", 1)
    assert torch.equal(firth.accuracies(head, episodes, [firth.Fit(1)], torch.Generator()), found[:, :1])


def test_an_imbalanced_batch_keeps_the_first_examples_of_each_class_and_every_query(generator):
    whole = EpisodeSampler(clusters(), 3, 4, 2).sample(2, generator)
    cut = whole.with_shots([1, 4, 2])
    assert cut.support_labels.tolist() == [[0, 1, 1, 1, 1, 2, 2]] * 2 and cut.query is whole.query
    assert torch.equal(cut.support, whole.support[:, [0, 4, 5, 6, 7, 8, 9]])


@pytest.mark.parametrize(("n_features", "scale"), [(5, 1), (40, 1), (40, 30), (40, 0.01)])
def test_converged_fit_equals_scikit_learn(n_features, scale, generator):
    support, labels, query, _ = (
        EpisodeSampler(clusters(n_features), 4, 5, 5).sample(2, generator).with_shots([5, 1, 3, 5])
    )
    support, query = (scale * (part.double() + 3) for part in (support, query))
    weights, biases = firth.fit_converged(support, labels, [0, 0.5], tol=1e-9)
    for episode in range(2):
        for column, lam in enumerate([0, 0.5]):
            model = literal.scikit_learn(support[episode], labels[episode], lam, tol=1e-12, solver="newton-cholesky")
            found = (weights[episode, column] @ query[episode].T + biases[episode, column]).softmax(0).T
            assert found.numpy() == pytest.approx(model.predict_proba(query[episode]), abs=1e-5)


def test_nearest_mean_equals_scikit_learns(generator):
    from sklearn.neighbors import NearestCentroid

    episodes = EpisodeSampler(clusters(), 4, 5, 25).sample(3, generator).with_shots([5, 2, 3, 5])
    expected = [100 * NearestCentroid().fit(x, y).score(*query) for x, y, *query in episodes.unbind()]
    assert firth.nearest_mean_accuracies(episodes).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("lam", ["exact", 0.3])
def test_small_fits_equal_the_classifier(lam):
    x, labels = F.pad(torch.randn(4, 15, 2).double(), (0, 1), value=1.0), torch.arange(3).repeat(4, 5)
    for rows, weights in zip(x, firth.fit_small(x, labels, 3, lam), strict=True):
        model = FirthClassifier(lam).fit(rows[:, :2], labels[0])
        assert weights[:, :2].numpy() == pytest.approx(model.coef_, abs=1e-4)


def test_calibrated_samples_have_the_worked_mean_and_covariance(generator):
    square = 1.5**0.5 * torch.tensor([[1.0, 0], [-1, 0], [0, 1], [0, -1]])  # its covariance is I
    classes = [torch.tensor(mean) + size**0.5 * square for mean, size in [([0, 0], 1), ([2, 0], 3), ([10, 10], 9)]]
    x = torch.tensor([[1.0, 9.0]]).sqrt()
    samples = calibration.calibrated_samples(x, firth.base_statistics(classes), 400_000, generator)[0]
    torch.testing.assert_close(samples.mean(0), torch.ones(2), atol=0.01, rtol=0)
    torch.testing.assert_close(samples.T.cov(), 2 * torch.eye(2) + 0.21, atol=0.02, rtol=0)


def test_calibration_agrees_with_numpy_and_scikit_learn_on_singular_base_classes(generator):
    classes, base = clusters(12), list(torch.rand(5, 4, 12) * torch.arange(12))
    episodes = EpisodeSampler(replace(classes, examples=classes.examples.exp()), 3, 2, 25).sample(4, generator)
    for n_samples, tolerance in [(0, 1e-4), (600, 3)]:
        found = firth.calibrated_accuracies(episodes, firth.base_statistics(base), [0.1], n_samples, generator)
        moments = literal.moments(base)
        expected = [literal.dc_numpy(episode, *moments, 0.1, n_samples, tol=1e-8) for episode in episodes.unbind()]
        assert found.mean().item() == pytest.approx(sum(expected) / 4, abs=tolerance)
    with pytest.raises(ValueError, match="not negative"):
        firth.calibrated_accuracies(episodes._replace(query=-episodes.query), None, [0], 0, generator)


class LargestTensor(TorchFunctionMode):
    """Notes the most numbers that any one result has held."""

    size = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


def test_base_statistics_holds_one_covariance_at_a_time_and_keeps_each():
    classes = [torch.rand(n_rows, 30).double() for n_rows in (3, 4, 5) * 2]
    with LargestTensor() as largest:
        roots = firth.base_statistics(classes).roots
    assert largest.size == 30 * 30
    torch.testing.assert_close(roots.mT @ roots, torch.stack([rows.T.cov() for rows in classes]))


def test_calibrated_samples_copy_few_roots_at_a_time_and_are_the_same(monkeypatch):
    base, x = firth.base_statistics(list(torch.rand(3, 21, 20))), torch.rand(50, 20)
    at_once = calibration.calibrated_samples(x, base, 1, torch.Generator())
    monkeypatch.setitem(converged.CHUNK, "cpu", 3000)  # each row needs 800 numbers of roots
    with LargestTensor() as largest:
        in_blocks = calibration.calibrated_samples(x, base, 1, torch.Generator())
    assert largest.size <= 3000
    torch.testing.assert_close(in_blocks, at_once)


def test_wrn_28_10_has_its_known_size():
    with torch.device("meta"):
        model = firth.S2M2(28, 10)
        assert model(torch.empty(2, 3, 32, 32)).shape == (2, 640)
    body = sum(weight.numel() for part in (model.stages, model.norm) for weight in part.parameters())
    assert body + 6410 == 36_479_194  # with the usual linear head for ten classes


@pytest.mark.parametrize("place", range(4))
def test_mixing_in_all_of_a_partner_gives_that_partners_features(place):
    model, images, partners = firth.S2M2(10, 1).eval(), torch.rand(3, 3, 16, 16), torch.tensor([2, 0, 1])
    torch.testing.assert_close(model(images, place, 0.0, partners), model(images)[partners])
    assert not torch.allclose(model(images, place, 0.5, partners), model(images)) and model(images).min() >= 0


def test_both_phases_of_s2m2_learn(generator):
    model, images, labels = firth.S2M2(10, 1, n_classes=4, scale=10), torch.rand(4, 3, 8, 8), torch.arange(4)
    optimiser = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        optimiser.zero_grad()
        (model.rotation_loss(images, labels) + model.mixup_loss(images, labels, generator)).backward()
        optimiser.step()
    features = model(torch.cat([images.rot90(turns, (2, 3)) for turns in range(4)]))
    assert model.rotations(features).argmax(1).tolist() == [0] * 4 + [1] * 4 + [2] * 4 + [3] * 4
    assert model.classes(features).argmax(1).tolist() == [0, 1, 2, 3] * 4


def test_a_training_batch_is_shifted_and_mirrored_but_keeps_its_labels(generator):
    images = torch.zeros(3, 2, 3, 32, 32, dtype=torch.uint8)
    images[range(3), :, range(3), 16, 8] = 255
    batch, labels = cifar_fs.random_batch(Classes(images, tuple("rgb"), "dots"), 600, generator)
    _, channel, down, across = batch.nonzero().T
    assert torch.equal(channel, labels) and set(down.tolist()) == set(range(12, 21))
    assert set(across.tolist()) == {*range(4, 13), *range(19, 28)}


def test_geometric_estimates_have_their_exact_means(generator):
    mle, corrected = firth.geometric_estimates(0.5, 400_000, 10, generator)
    assert mle.mean(0)[[0, 1, 4, 9]].tolist() == pytest.approx([0.693147, 0.613706, 0.549069, 0.524877], abs=2e-3)
    assert corrected.mean(0).tolist() == pytest.approx([0.5] * 10, abs=3e-3)


def test_a_batch_warns_once_of_the_fits_that_ran_out_of_iterations(monkeypatch, generator):
    x, labels = torch.randn(3, 8, 2, generator=generator), torch.arange(8).remainder(2).expand(3, 8)
    monkeypatch.setattr(converged, "_MAX_ITERATIONS", 1)
    monkeypatch.setattr(converged, "_MAX_SMALL_ITERATIONS", 1)
    with pytest.warns(ConvergenceWarning, match="6 of 6 fits had not converged after 1 iterations") as caught:
        firth.fit_converged(x, labels, [0, 1])
    assert len(caught) == 1
    with pytest.warns(ConvergenceWarning, match="3 of 3 fits"):
        firth.fit_small(x, labels, 2, "exact")
