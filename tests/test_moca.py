import hashlib
import itertools
import math

import literal
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fslkit import moca
from fslkit.datasets import balls, sinusoids, sources, streams, study_files
from fslkit.moca import filter
from fslkit.runs import storage


def seeded():
    return torch.Generator().manual_seed(0)


def alpaca():
    """With inputs of 1, this estimates a constant."""
    return moca.ALPaCA(nn.Identity(), 1, noise=0.25).double()


def pcoc():
    learner = moca.PCOC(nn.Identity(), 1, n_way=2, noise=0.25, count=1).double()
    learner.q.data = torch.tensor([[-1.0], [1.0]]).double()
    return learner


def known_classes():
    return moca.KnownClasses(n_features=4, n_classes=3).double()


def randomised(learner):
    for weight in learner.parameters():
        nn.init.normal_(weight)
    return learner.double()


def frozen(learner):
    """The same learner with one fixed draw of its noise, so that it can be refitted."""
    learner, prior = learner.double(), learner.double().prior(1, seeded())
    learner.prior = lambda n_streams, generator: prior.expand(n_streams, -1, -1)
    return learner


def enumerate_segmentations(learner, x, y, hazard):
    """The last point's loss and the belief after it, by summing over every pattern of switches."""
    n = y.shape[1]
    log_x, log_y = {}, {}
    for start in range(n):
        states = learner.prior(1, None)
        for t in range(start, n):
            predictive = learner.predict(states, x[:, t])
            log_x[start, t] = float(predictive.log_x)
            log_y[start, t] = float(learner.log_likelihood(predictive.predictions, y[:, t]))
            states = learner.update(predictive.states, x[:, t], y[:, t])
    with_label, without_label = torch.zeros(n).double(), 0.0
    for switches in itertools.product([0, 1], repeat=n - 1):
        starts = list(itertools.accumulate((t * switch for t, switch in enumerate((1, *switches))), max))
        weight = math.prod(hazard if switch else 1 - hazard for switch in switches)
        weight *= math.exp(sum(log_x[start, t] + log_y[start, t] for t, start in enumerate(starts)))
        with_label[n - 1 - starts[-1]] += weight
        without_label += weight / math.exp(log_y[starts[-1], n - 1])
    return -math.log(with_label.sum() / without_label), with_label / with_label.sum()


KINDS = ["alpaca", "pcoc", "cnp", "lstm", "known classes", "forecaster"]


def learner_and_stream(kind, n):
    labels, vectors = torch.randint(2, (1, n)), torch.randn(2, 1, n, 4).double()
    return {
        "alpaca": lambda: (randomised(moca.ALPaCA(nn.Sequential(nn.Linear(4, 3), nn.Tanh()), 3, 4, noise=2)), *vectors),
        "pcoc": lambda: (randomised(moca.PCOC(nn.Linear(4, 2), 2, n_way=2, noise=2, count=1)), vectors[0], labels),
        "cnp": lambda: (frozen(moca.CNP(4)), 10 * vectors[0], labels),
        "lstm": lambda: (frozen(moca.LSTMLearner()), *vectors),
        "known classes": lambda: (known_classes(), vectors[0], labels),
        "forecaster": lambda: (moca.Forecaster().double(), torch.rand(1, n, 12).double(), 0.1 * vectors[1]),
    }[kind]()


@pytest.mark.parametrize("kind", KINDS)
@given(n=st.integers(1, 7), hazard=st.floats(0.001, 0.999), seed=st.integers(0, 1000))
def test_filter_equals_the_enumeration_of_all_segmentations(kind, n, hazard, seed):
    torch.manual_seed(seed)
    learner, x, y = learner_and_stream(kind, n)
    with torch.no_grad():
        trace = moca.run_filter(learner, x, y, hazard, seeded())
        loss, belief = enumerate_segmentations(learner, x, y, hazard)
    assert trace.losses()[0, -1].item() == pytest.approx(loss, abs=1e-9)
    torch.testing.assert_close(trace.log_posterior[0, -1].exp(), belief)


@pytest.mark.parametrize(
    ("learner", "x", "y", "expected_losses", "expected_belief"),
    [
        (
            alpaca(),
            [1.0] * 4,
            [[1], [1.2], [-1], [-0.8]],
            [1.572365, 1.144334, 3.570546, 0.819268],
            [0.067496, 0.870210, 0.013172, 0.049122],
        ),
        (
            pcoc(),
            [-1, 1.5, 2, 1.8],
            [0, 1, 0, 0],
            [0.183901, 0.015877, 5.390358, 0.481512],
            [0.002957, 0.606414, 0.389838, 0.000791],
        ),
    ],
)
def test_worked_values(learner, x, y, expected_losses, expected_belief):
    x, y = torch.tensor([x]).double()[..., None], torch.tensor([y])
    trace = moca.run_filter(learner, x, y, 0.1, seeded())
    assert trace.losses()[0].tolist() == pytest.approx(expected_losses, abs=2e-6)
    assert trace.log_posterior[0, -1].exp().tolist() == pytest.approx(expected_belief, abs=2e-6)


def test_alpacas_rank_one_updates_equal_the_batch_posterior():
    learner = randomised(moca.ALPaCA(nn.Identity(), 3, 2))
    x, y, states = torch.randn(21, 3).double(), torch.randn(20, 2).double(), learner.prior(1, None)
    for row in range(20):
        states = learner.update(states, x[None, row], y[None, row])
    c = torch.linalg.inv(torch.linalg.inv(learner.root @ learner.root.T) + x[:20].T @ x[:20])
    mean, variance = learner.predict(states, x[None, 20]).predictions[0, 0].T
    torch.testing.assert_close(mean, x[20] @ c @ (learner.q + x[:20].T @ y))
    torch.testing.assert_close(variance, (0.05 * (1 + x[20] @ c @ x[20])).expand(2))


def level_shifts(n, hazard=0.1):
    tasks = (torch.rand(n) < hazard).cumsum(0)
    return torch.ones(1, n, 1).double(), (torch.randn(n + 1)[tasks] + 0.5 * torch.randn(n)).double().view(1, n, 1)


def test_a_hazard_for_each_point_gives_the_plain_filter_if_it_is_constant_and_the_oracle_if_it_is_certain():
    batch, learner = sinusoids.sample(3, 30, 0.2, seeded()), moca.curve_learner(4)

    def trace(hazard):
        return moca.run_filter(learner, batch.x, batch.y, hazard, seeded())

    torch.testing.assert_close(trace(torch.full((3, 30), 0.2)), trace(0.2))
    both = trace((batch.run_length == 0).float()).losses(), trace(0.2).given(batch.run_length).losses()
    torch.testing.assert_close(*both)
    torch.testing.assert_close(*(torch.autograd.grad(each.mean(), [*learner.encoder.parameters()]) for each in both))
    with pytest.raises(ValueError, match="between 0 and 1"):
        trace(torch.full((3, 30), 1.5))
    with pytest.raises(ValueError, match=r"must have the shape \(3, 30\)"):
        trace(torch.full((3, 29), 0.5))


def test_the_hazard_can_be_learned():
    learner, (x, y) = alpaca(), level_shifts(12)

    def loss(hazard):
        return moca.run_filter(learner, x, y, hazard, seeded()).losses().sum()

    hazard = torch.tensor(0.2, dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad(loss(hazard), hazard)
    assert gradient.item() == pytest.approx((loss(0.2 + 1e-6) - loss(0.2 - 1e-6)).item() / 2e-6, rel=1e-5)


@pytest.mark.parametrize(("n_hypotheses", "tolerance"), [(150, 1e-12), (20, 0.01)])
def test_online_filter_follows_the_exact_one(n_hypotheses, tolerance):
    learner, (x, y) = alpaca(), level_shifts(150)
    trace, online, found = moca.run_filter(learner, x, y, 0.1, seeded()), moca.Online(learner, 0.1, n_hypotheses), []
    for x_t, y_t in zip(x[0], y[0], strict=True):
        weights, predictions = online.predict(x_t)
        assert len(weights) <= n_hypotheses and not predictions.requires_grad
        chance = weights @ learner.log_likelihood(predictions[None], y_t[None])[0].exp()
        found.append([-chance.log(), online.update(x_t, y_t)])
    exact = torch.stack([trace.losses()[0], trace.log_posterior[0, :, 0].exp()], 1)
    assert ((torch.tensor(found, dtype=torch.float64) - exact).abs().mean(0) < tolerance).all()


def test_a_missing_label_moves_the_belief_but_no_state():
    online, one = moca.Online(alpaca(), 0.25), torch.ones(1).double()
    online.update(one, 3 * one)
    assert online.update(one, None) == pytest.approx(0.25)
    weights, predictions = online.predict(one)
    assert (weights @ predictions[:, 0, 0]).item() == pytest.approx(0.75**2 * 1.5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_label_is_predicted_and_not_learned_from(kind):
    learner, x, y = learner_and_stream(kind, 5)
    gappy = y.double().index_fill(1, torch.tensor(2), math.nan)
    trace = moca.run_filter(learner, x.repeat(2, 1, 1), torch.cat([gappy, y]), 0.2, seeded())
    whole = moca.run_filter(learner, x, y, 0.2, seeded())
    torch.testing.assert_close(trace.losses()[1], whole.losses()[0])  # the other stream of the batch is untouched
    torch.testing.assert_close(trace.predictions[0, :3], whole.predictions[0, :3])
    assert trace.losses()[0, 2].item() == pytest.approx(0, abs=1e-12)

    with_nan, with_none = moca.Online(learner, 0.2), moca.Online(learner, 0.2)
    for t in range(5):
        expected = with_none.update(x[0, t], None if t == 2 else y[0, t])
        assert with_nan.update(x[0, t], gappy[0, t]) == pytest.approx(expected)
        assert trace.log_posterior[0, t, 0].exp().item() == pytest.approx(expected)

    trace.losses().sum().backward()
    assert all(weight.grad.isfinite().all() for weight in learner.parameters() if weight.grad is not None)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [(math.nan, 1, "An input is NaN"), (math.inf, 1, "An input"), (1, math.inf, "A label is inf")],
)
def test_any_other_number_that_is_not_finite_is_refused_and_leaves_the_filter_as_it_was(x, y, message):
    x, y = (torch.full((1, 1, 1), value).double() for value in (x, y))
    with pytest.raises(ValueError, match=message):
        moca.run_filter(alpaca(), x, y, 0.1, seeded())
    online, one = moca.Online(alpaca(), 0.1), torch.ones(1).double()
    with pytest.raises(ValueError, match=message):
        online.update(x[0, 0], y[0, 0])
    assert online.update(one, one) == 1


def test_online_takes_a_new_hazard_between_steps():
    online, one = moca.Online(alpaca(), 0.25, n_hypotheses=2), torch.ones(1).double()
    for hazard, expected in [(0.25, [0.25, 0.75]), (0.5, [0.5, 0.5])]:
        online.hazard = hazard
        online.update(one, one)
        assert online.predict(one).weights.tolist() == pytest.approx(expected)
    online.hazard = 0
    assert online.update(one, one) > 0 and online.update(one, 100 * one) == 0


SETTINGS = [
    (lambda **kw: moca.ALPaCA(nn.Identity(), 1, **kw), "noise", 0.3),
    (lambda **kw: moca.PCOC(nn.Identity(), 1, 2, **kw), "noise", 0.3),
    (lambda **kw: moca.PCOC(nn.Identity(), 1, 2, **kw), "count", 3),
    (lambda **kw: moca.KnownClasses(2, 3, **kw), "n_way", 3),
    (moca.LSTMLearner, "output", "tanh"),
    (moca.Forecaster, "hazard", 0.3),
]


@pytest.mark.parametrize(("build", "name", "value"), SETTINGS)
def test_a_setting_is_saved_with_the_weights(build, name, value, tmp_path):
    torch.save(nn.ModuleList([build(**{name: value})]).state_dict(), tmp_path / "saved.pt")
    state, loaded = torch.load(tmp_path / "saved.pt", weights_only=True), nn.ModuleList([build()])
    loaded.load_state_dict(state)
    assert getattr(loaded[0], name) == value and state.keys() == loaded.state_dict().keys()


@pytest.mark.parametrize(("build", "name", "value"), SETTINGS)
def test_a_state_without_settings_loads_and_leaves_them_as_built(build, name, value):
    learner = build(**{name: value})
    learner.load_state_dict(dict(build().named_parameters()))
    assert getattr(learner, name) == value


def test_a_noise_that_is_made_a_parameter_is_saved_as_one():
    learned, loaded = alpaca(), alpaca()
    learned.noise, loaded.noise = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.tensor(1.0))
    loaded.load_state_dict(learned.state_dict())
    assert loaded.noise.requires_grad and loaded.noise == 0.5


def test_belief_stays_normalised_under_extreme_likelihoods():
    n_steps = 1000
    log_y = -1e4 * torch.rand(1, n_steps * (n_steps + 1) // 2)
    for log_belief in filter.beliefs(log_y, n_steps, 0.01, moca.filter_step):
        totals = [row.exp().sum() for row in log_belief[0].split(list(range(1, n_steps + 1)))]
        torch.testing.assert_close(torch.stack(totals), torch.ones(n_steps))


@pytest.fixture
def stream():
    return streams.join([(3 * torch.randn(n, 5).double(), torch.randint(2, (n,))) for n in (4, 6, 3)])


def test_prefix_sums_give_the_literal_forms_loss(stream):
    cnp, noise = moca.CNP(5).double(), torch.randn(13, 64, generator=seeded()).double()
    found = -moca.classify(cnp, stream, 0.2, seeded()).log_probabilities[range(13), stream.y].sum()
    torch.testing.assert_close(found, literal.cnp_loss(cnp, stream, 0.2, noise))


@pytest.mark.parametrize("rule", ["uniform", "everything", "oracle", "window_3"])
def test_fixed_rules_equal_their_literal_form(rule, stream):
    cnp, noise = moca.CNP(5).double(), torch.randn(13, 64, generator=seeded()).double()
    found = moca.classify(cnp, stream, rule, seeded()).log_probabilities.exp()
    for t in range(13):
        true = int(stream.run_length[t])
        windows = {"uniform": range(t + 1), "everything": [t], "oracle": [true], "window_3": [min(t, 3)]}[rule]
        expected = sum(literal.cnp_window(cnp, stream, t, r, noise) for r in windows) / len(windows)
        torch.testing.assert_close(found[t], expected)


def test_prefix_sums_give_the_step_by_step_filters_loss_belief_and_gradient(stream):
    cnp = moca.CNP(5).double()
    fast = moca.classify(cnp, stream, 0.2, seeded())
    fast_loss = -fast.log_probabilities[range(13), stream.y]
    trace = moca.run_filter(cnp, stream.x[None], stream.y[None], 0.2, seeded())
    loss = trace.losses()[0]
    torch.testing.assert_close((fast_loss, fast.log_belief), (loss, trace.log_posterior[0]))
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), cnp.parameters()) for each in (fast_loss, loss)))


@pytest.mark.parametrize("rule", [0.2, "uniform", "everything", "oracle", "window_3"])
@pytest.mark.parametrize("t", [0, 5, 11])
def test_no_prediction_is_changed_by_its_own_label_or_a_later_point(rule, t, stream):
    cnp, other = moca.CNP(5).double(), stream._replace(x=stream.x.clone(), y=stream.y.clone())
    other.y[t:] = 1 - other.y[t:]
    other.x[t + 1 :] += 1
    first, second = (moca.classify(cnp, each, rule, seeded()).log_probabilities for each in (stream, other))
    torch.testing.assert_close(first[: t + 1], second[: t + 1], atol=1e-12, rtol=0)
    assert not torch.allclose(first[t + 1], second[t + 1])


@pytest.mark.parametrize("rule", ["hazard_0.2", "uniform", "everything", "oracle", "window_3"])
def test_a_batch_of_streams_equals_each_stream_alone(rule, stream):
    cnp, pieces, generator = moca.CNP(5).double(), [stream.piece(0, 8), stream.piece(5, 13)], seeded()
    alone = torch.stack([moca.classify(cnp, piece, rule, generator).log_probabilities for piece in pieces])
    torch.testing.assert_close(moca.classify(cnp, streams.stack(pieces), rule, seeded()).log_probabilities, alone)


def test_networks_have_the_studys_sizes():
    sizes = [sum(weight.numel() for weight in model.parameters()) for model in (moca.CNP(), moca.LSTMLearner())]
    assert sizes == [11_842, 30_148]


@pytest.mark.parametrize("hazard", [0.0, 0.3])
def test_carried_states_equal_running_every_window_again(hazard):
    learner, x = frozen(moca.LSTMLearner()), torch.rand(2, 7, 4).double()
    torch.testing.assert_close(
        moca.predict_moves(learner, x, hazard, seeded()), literal.lstm_moves(learner, x, hazard, None)
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
def test_the_studys_own_form_equals_running_every_window_from_fresh_noise(dtype, tolerance):
    rerun, plain, x = moca.RerunLSTM().to(dtype), moca.LSTMLearner().to(dtype), torch.rand(2, 16, 4, dtype=dtype)
    plain.load_state_dict(rerun.state_dict())
    found, expected = moca.predict_moves(rerun, x, 0.3, seeded()), literal.lstm_moves(plain, x, 0.3, seeded())
    gradients = [torch.autograd.grad(a.square().sum(), b.parameters()) for a, b in [(found, rerun), (expected, plain)]]
    torch.testing.assert_close((found, gradients[0]), (expected, gradients[1]), atol=tolerance, rtol=tolerance)


def test_a_forecast_keeps_the_given_frames_and_then_follows_its_own_moves():
    learner, start = moca.LSTMLearner().double(), torch.rand(2, 4, 4).double()
    path = moca.forecast(learner, start, 9, 0.1, seeded())
    assert torch.equal(path[:, :4], start) and path.shape == (2, 9, 4)
    torch.testing.assert_close(10 * path.diff(dim=1)[:, 3:], moca.predict_moves(learner, path, 0.1, seeded())[:, 3:])


def test_an_exact_hit_has_a_finite_likelihood():
    assert moca.LSTMLearner().log_likelihood(torch.ones(1, 2, 4), torch.ones(1, 4)).isfinite().all()


@pytest.mark.parametrize("window", [0, 3, 50])
def test_a_fixed_belief_equals_refitting_on_that_window(window):
    learner, (x, y) = alpaca(), level_shifts(8)
    found = moca.run_filter(learner, x, y, 0.1, seeded()).given(window).losses()[0]
    for t in range(8):
        seen = y[0, max(0, t - window) : t, 0]
        predictive = torch.distributions.Normal(seen.sum() / (len(seen) + 1), (0.25 + 0.25 / (len(seen) + 1)) ** 0.5)
        assert found[t].item() == pytest.approx(-predictive.log_prob(y[0, t, 0]).item(), abs=1e-6)


def test_known_classes_is_bayes_rule_over_pairs_of_classes():
    learner, x, y = known_classes(), torch.randn(4, 4).double(), torch.tensor([0, 1, 0, 1])
    learner.stray.data.fill_(-100)
    density = (-0.5 * (x[:, None] - learner.means).square().sum(2)).exp()  # (point, class)
    chances = torch.zeros(2).double()
    for pair, last in itertools.product(itertools.product(range(3), repeat=2), range(2)):
        chances[last] += math.prod(density[t, pair[label]] for t, label in enumerate([*y[:3], last]))
    trace = moca.run_filter(learner, x[None], y[None], 0.1, seeded()).given(3)
    torch.testing.assert_close(trace.log_probabilities()[0, 3].exp(), chances / chances.sum())


def test_the_forecaster_reads_no_later_frame_and_treats_both_balls_alike():
    model, given = moca.Forecaster().double(), torch.rand(2, 8, 4).double()
    ahead = model(given, seeded())[1]
    torch.testing.assert_close(model(given[:, :6], seeded())[1], ahead[:, :4])
    torch.testing.assert_close(model(given.roll(2, 2), seeded())[1], ahead.roll(2, 3))
    assert torch.equal(model.sample_forecast(given, 12, seeded())[:, :8], given)


@pytest.mark.parametrize("output", ["tanh", "position"])
def test_the_studys_other_outputs_give_moves_too(output):
    learner, plain, x = moca.LSTMLearner(output), moca.LSTMLearner(), torch.rand(2, 4)
    plain.load_state_dict(dict(learner.named_parameters()))
    raw, found = (each.predict(each.prior(2, seeded()), x).predictions for each in (plain, learner))
    torch.testing.assert_close(found, raw.tanh() if output == "tanh" else balls.BOX * (raw - x[:, None]))


def test_the_bayes_filter_has_the_known_losses(generator):
    batch = sinusoids.sample(60, 100, 0.1, generator)
    hazards = [0.1, (batch.run_length == 0).float(), 1.0]
    found = [moca.bayes_losses(batch.x, batch.y, hazard).mean().item() for hazard in hazards]
    assert found == pytest.approx([0.67, 0.42, 1.91], abs=0.06)


def test_the_shipped_alpaca_is_near_the_bayes_filter_and_not_below_it(generator):
    state, about = storage.shipped_weights("moca/sinusoid/alpaca")
    learner = moca.curve_learner(about["n_features"])
    learner.load_state_dict(state)
    x, y, *_ = sinusoids.sample(30, 100, 0.1, generator)
    with torch.no_grad():
        gap = moca.run_filter(learner, x, y, 0.1, generator).losses() - moca.bayes_losses(x, y, 0.1)
    assert 0 < gap.mean() < 0.1


def test_an_untrained_gaussian_filter_gets_996_of_the_studys_test_points(real):
    real("moca-study/euclidean_test_oracle.pt")
    learner = moca.PCOC(nn.Identity(), n_features=20, n_way=2, noise=20 / 3)
    nn.init.constant_(learner.log_precision, math.log(1 / 4))
    right = 0
    for x, y, _ in streams.study_pieces(streams.load_streams("study").test):
        with torch.no_grad():
            trace = moca.run_filter(learner, x[None], y[None], 1 / 12, seeded())
        right += int((trace.log_probabilities()[0].argmax(1) == y).sum())
    assert right == 996


@pytest.fixture
def study_server(server, monkeypatch):
    """Serves small files of the study's form, under their own hashes."""
    task, simulations = (torch.ones(2, 20), torch.arange(2)), (torch.ones(2, 100, 4),)
    for name, content in (dict.fromkeys(streams.FILES, [task]) | dict.fromkeys(balls.FILES, simulations)).items():
        torch.save(content, server.folder / name)
        monkeypatch.setitem(study_files.SHA256, name, hashlib.sha256((server.folder / name).read_bytes()).hexdigest())
    monkeypatch.setattr(study_files, "URL", server.url)
    monkeypatch.setattr(study_files, "_WEIGHTS_URL", server.url)
    return server


@pytest.mark.parametrize("load", [streams.load_streams, balls.load_simulations])
def test_auto_downloads_the_studys_files_and_generates_data_only_when_offline(load, study_server, monkeypatch):
    with monkeypatch.context() as offline:
        offline.setenv("FSLKIT_OFFLINE", "1")
        assert not load("auto").from_study
    assert load("auto").from_study


def test_a_download_with_another_hash_is_refused(study_server):
    for name in (balls.FILES[0], "weights_lstm.pt"):
        (study_server.folder / name).write_bytes(b"not the study's")
    with pytest.raises(sources.DataUnavailable, match="checksum"):
        balls.load_simulations("auto")
    with pytest.raises(sources.DataUnavailable, match="checksum"):
        study_files.load_weights("weights_lstm.pt")
