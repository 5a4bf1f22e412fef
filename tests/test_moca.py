import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal

from fslkit import moca
from fslkit.datasets import streams
from fslkit.moca import filter


def seeded():
    return torch.Generator().manual_seed(0)


class Mean:
    """Bayesian estimation of a constant: a state is its precision-weighted sum, and its count."""

    def prior(self, n_streams, generator):
        return torch.tensor([0.0, 1.0]).double().expand(n_streams, 1, 2)

    def predict(self, states, x):
        total, count = states.unbind(-1)
        return moca.Guess(torch.stack([total / count, (0.25 * (1 + 1 / count)).sqrt()], -1), states)

    def log_likelihood(self, predictions, y):
        return Normal(*predictions.unbind(-1)).log_prob(y[:, None])

    def update(self, states, x, y):
        return states + torch.stack([y, torch.ones_like(y)], -1)[:, None]


class Clusters:
    """Two Gaussian classes with a model of x: a state is each class's weighted sum, precision and count."""

    def prior(self, n_streams, generator):
        return torch.tensor([-1.0, 1, 1, 1, 1, 1]).double().expand(n_streams, 1, 6)

    def predict(self, states, x):
        total, precision, count = states.chunk(3, -1)
        density = Normal(total / precision, (1 / precision + 0.25).sqrt()).log_prob(x[:, None, None])
        joint = (count / count.sum(-1, keepdim=True)).log() + density
        return moca.Guess(joint.log_softmax(-1), states, joint.logsumexp(-1))

    log_likelihood = moca.CNP.log_likelihood

    def update(self, states, x, y):
        member = torch.eye(2).double()[y]
        return states + torch.cat([4 * x[:, None] * member, 4 * member, member], -1)[:, None]


def frozen(learner):
    """The same learner with one fixed draw of its noise, so that it can be refitted."""
    learner, prior = learner.double(), learner.double().prior(1, seeded())
    learner.prior = lambda n_streams, generator: prior.expand(n_streams, -1, -1)
    return learner


def losses(learner, trace, y):
    steps = zip(trace.predictions.unbind(1), trace.before.unbind(1), y.unbind(1), strict=True)
    return torch.stack(
        [
            -(belief[:, : t + 1] + learner.log_likelihood(guess[:, : t + 1], label)).logsumexp(1)
            for t, (guess, belief, label) in enumerate(steps)
        ],
        1,
    )


def enumerate_segmentations(learner, x, y, hazard):
    """The last point's loss and the belief after it, by summing over every pattern of switches."""
    n = y.shape[1]
    log_x, log_y = {}, {}
    for start in range(n):
        states = learner.prior(1, None)
        for t in range(start, n):
            guess = learner.predict(states, x[:, t])
            log_x[start, t] = float(guess.log_x)
            log_y[start, t] = float(learner.log_likelihood(guess.predictions, y[:, t]))
            states = learner.update(guess.states, x[:, t], y[:, t])
    with_label, without_label = torch.zeros(n).double(), 0.0
    for switches in itertools.product([0, 1], repeat=n - 1):
        starts = list(itertools.accumulate((t * switch for t, switch in enumerate((1, *switches))), max))
        weight = math.prod(hazard if switch else 1 - hazard for switch in switches)
        weight *= math.exp(sum(log_x[start, t] + log_y[start, t] for t, start in enumerate(starts)))
        with_label[n - 1 - starts[-1]] += weight
        without_label += weight / math.exp(log_y[starts[-1], n - 1])
    return -math.log(with_label.sum() / without_label), with_label / with_label.sum()


@pytest.mark.parametrize("kind", ["mean", "clusters", "cnp", "lstm"])
@given(n=st.integers(1, 7), hazard=st.floats(0.001, 0.999), seed=st.integers(0, 1000))
def test_filter_equals_the_enumeration_of_all_segmentations(kind, n, hazard, seed):
    torch.manual_seed(seed)
    numbers, labels, vectors = torch.randn(1, n).double(), torch.randint(2, (1, n)), torch.randn(2, 1, n, 4).double()
    learner, x, y = {
        "mean": (Mean(), numbers, numbers),
        "clusters": (Clusters(), numbers, labels),
        "cnp": (frozen(moca.CNP(4)), 10 * vectors[0], labels),
        "lstm": (frozen(moca.LSTMLearner()), *vectors),
    }[kind]
    with torch.no_grad():
        trace = moca.run_filter(learner, x, y, hazard, seeded())
        loss, belief = enumerate_segmentations(learner, x, y, hazard)
    assert losses(learner, trace, y)[0, -1].item() == pytest.approx(loss, abs=1e-9)
    torch.testing.assert_close(trace.after[0, -1].exp(), belief)


@pytest.mark.parametrize(
    ("learner", "x", "y", "expected_losses", "expected_belief"),
    [
        (
            Mean(),
            [0.0] * 4,
            [1, 1.2, -1, -0.8],
            [1.572365, 1.144334, 3.570546, 0.819268],
            [0.067496, 0.870210, 0.013172, 0.049122],
        ),
        (
            Clusters(),
            [-1, 1.5, 2, 1.8],
            [0, 1, 0, 0],
            [0.183901, 0.015877, 5.390358, 0.481512],
            [0.002957, 0.606414, 0.389838, 0.000791],
        ),
    ],
)
def test_worked_values(learner, x, y, expected_losses, expected_belief):
    x, y = torch.tensor([x]), torch.tensor([y])
    trace = moca.run_filter(learner, x, y, 0.1, seeded())
    assert losses(learner, trace, y)[0].tolist() == pytest.approx(expected_losses, abs=2e-6)
    assert trace.after[0, -1].exp().tolist() == pytest.approx(expected_belief, abs=2e-6)


def test_belief_stays_normalised_under_extreme_likelihoods():
    before, after = filter.beliefs(-1e4 * torch.rand(1000, 1000), 0.01)
    for belief in (before, after):
        torch.testing.assert_close(belief.exp().sum(1), torch.ones(1000))
        assert not belief.exp().triu(1).any()


@pytest.fixture
def stream():
    return streams.join([(3 * torch.randn(n, 5).double(), torch.randint(2, (n,))) for n in (4, 6, 3)])


def literal_cnp(cnp, stream, t, run_length, noise):
    """The study's form: encode the window afresh."""
    x, y = stream.x[t - run_length : t], stream.y[t - run_length : t]
    summary = torch.cat([cnp.encoder(x[y == label]).sum(0) / 2 for label in (0, 1)]) if run_length else noise[t]
    return cnp.decoder(torch.cat([stream.x[t], summary])).softmax(0)


@pytest.mark.parametrize("rule", ["uniform", "everything", "oracle"])
def test_fixed_rules_equal_their_literal_form(rule, stream):
    cnp, noise = moca.CNP(5).double(), torch.randn(13, 64, generator=seeded()).double()
    found = moca.classify(cnp, stream, rule, seeded()).log_probabilities.exp()
    for t in range(13):
        windows = {"uniform": range(t + 1), "everything": [t], "oracle": [int(stream.run_length[t])]}[rule]
        torch.testing.assert_close(found[t], sum(literal_cnp(cnp, stream, t, r, noise) for r in windows) / len(windows))


def test_prefix_sums_give_the_step_by_step_filters_loss_belief_and_gradient(stream):
    cnp = moca.CNP(5).double()
    fast = moca.classify(cnp, stream, 0.2, seeded())
    fast_loss = -fast.log_probabilities[range(13), stream.y]
    trace = moca.run_filter(cnp, stream.x[None], stream.y[None], 0.2, seeded())
    loss = losses(cnp, trace, stream.y[None])[0]
    torch.testing.assert_close((fast_loss, fast.log_belief), (loss, trace.after[0]))
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), cnp.parameters()) for each in (fast_loss, loss)))


@pytest.mark.parametrize("rule", [0.2, "uniform", "everything", "oracle"])
@pytest.mark.parametrize("t", [0, 5, 11])
def test_no_prediction_is_changed_by_its_own_label_or_a_later_point(rule, t, stream):
    cnp, other = moca.CNP(5).double(), stream._replace(x=stream.x.clone(), y=stream.y.clone())
    other.y[t:] = 1 - other.y[t:]
    other.x[t + 1 :] += 1
    first, second = (moca.classify(cnp, each, rule, seeded()).log_probabilities for each in (stream, other))
    torch.testing.assert_close(first[: t + 1], second[: t + 1], atol=1e-12, rtol=0)
    assert not torch.allclose(first[t + 1], second[t + 1])


def test_networks_have_the_studys_sizes():
    sizes = [sum(weight.numel() for weight in model.parameters()) for model in (moca.CNP(), moca.LSTMLearner())]
    assert sizes == [11_842, 30_148]


@pytest.mark.parametrize("hazard", [0.0, 0.3])
def test_carried_states_equal_running_every_window_again(hazard):
    learner, x = frozen(moca.LSTMLearner()), torch.rand(2, 7, 4).double()
    y, weights, expected = 10 * x.diff(dim=1), torch.ones(2, 1).double(), []
    for t in range(6):
        guesses = []
        for start in range(t, -1, -1) if hazard else [0]:
            state, last_move = learner.prior(2, None)[:, 0, :128].chunk(2, 1), torch.zeros(2, 4).double()
            for frame in range(start, t + 1):
                code = learner.encoder(x[:, frame])
                state, last_move = learner.cell(torch.cat([code, last_move], 1), state), y[:, frame]
            guesses.append(learner.decoder(torch.cat([state[0], code], 1)))
        guesses = torch.stack(guesses, 1)
        expected.append((weights[..., None] * guesses).sum(1))
        if hazard:
            weights = weights / (guesses - y[:, t, None]).square().sum(2)
            weights = torch.cat([torch.full((2, 1), hazard), (1 - hazard) * weights / weights.sum(1, keepdim=True)], 1)
    torch.testing.assert_close(moca.predict_moves(learner, x, hazard, seeded()), torch.stack(expected, 1))


def test_a_forecast_keeps_the_given_frames_and_then_follows_its_own_moves():
    learner, start = moca.LSTMLearner().double(), torch.rand(2, 4, 4).double()
    path = moca.forecast(learner, start, 9, 0.1, seeded())
    assert torch.equal(path[:, :4], start) and path.shape == (2, 9, 4)
    torch.testing.assert_close(10 * path.diff(dim=1)[:, 3:], moca.predict_moves(learner, path, 0.1, seeded())[:, 3:])


def test_an_exact_hit_has_a_finite_likelihood():
    assert moca.LSTMLearner().log_likelihood(torch.ones(1, 2, 4), torch.ones(1, 4)).isfinite().all()
