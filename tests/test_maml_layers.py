"""MAML through every kind of layer: its meta-gradient is that of plain SGD, or the network is refused."""

import copy
import pickle
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from fslkit import maml
from fslkit.datasets.episodes import Episodes
from fslkit.maml.autodiff.operations import PlainOperations
from fslkit.maml.networks import Block

pytestmark = [
    pytest.mark.filterwarnings("error:.*(unchecked|finite differences|runs uncompiled)"),
    pytest.mark.filterwarnings("ignore:.*(weight_norm. is deprecated|performance drop)"),
]

INNER_LR = 0.3
WIDTH = 4  # each layer under test maps (example, 2, WIDTH) to that shape
FORMS = {"looped": {"chunk_size": 1}, "batched": {"chunk_size": 2}, "traced": {"chunk_size": 1, "traced": True}}


class Apply(nn.Module):
    """`function(x, *layers)` as a layer."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def linear():
    return nn.Linear(WIDTH, WIDTH)


def around(layer):
    first, last = nn.Linear(WIDTH, WIDTH, bias=False), nn.Linear(2 * WIDTH, 3, bias=False)
    return nn.Sequential(first, layer, nn.Flatten(), nn.Tanh(), last).double()


def episodes(n=2):
    labels = torch.arange(3).repeat(n, 2)
    support, query = torch.randn(2, n, 6, 2, WIDTH, dtype=torch.float64)
    return Episodes(support, labels, query, labels)


def twice(layer):
    return nn.Sequential(layer, nn.Tanh(), layer)


def tied():
    first, second = linear(), linear()
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def hooked():
    layer = linear()
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0].sin())
    layer.register_forward_hook(lambda layer, _, output: output * layer.bias)
    return layer


def with_buffer():
    layer = Apply(lambda x, inner: inner(x) * inner.gain, linear())
    layer.layers[0].register_buffer("gain", torch.rand(WIDTH))
    return layer


def materialised():
    layer = nn.Sequential(nn.LazyLinear(WIDTH), nn.LazyBatchNorm1d())
    layer(torch.randn(3, 2, WIDTH))
    return layer


def recurrent(layer):
    return Apply(lambda x, layer: layer(x)[0], layer)


def cell(layer):
    def unroll(x, layer):
        state = layer(x[:, 1], layer(x[:, 0]))
        return torch.stack(state if isinstance(state, tuple) else [state, x[:, 0]], 1)

    return Apply(unroll, layer)


def embedding(kind=nn.Embedding, **options):
    return Apply(lambda x, table: x * table((x[..., 0] > 0).long()).view(len(x), -1, WIDTH), kind(2, WIDTH, **options))


def on_images(*layers):
    return nn.Sequential(nn.Unflatten(2, (2, 2)), *layers, nn.Flatten(2))


def transformer(dropout=0.0):
    return nn.TransformerEncoderLayer(WIDTH, 2, 4, dropout, batch_first=True)


RIGHT = {
    "a layer used twice": lambda: twice(linear()),
    "a container used twice": lambda: twice(nn.Sequential(nn.PReLU())),
    "a parameter in two layers": tied,
    "forward hooks": hooked,
    "a buffer": with_buffer,
    "lazy layers, once called": materialised,
    "transformer": transformer,
    "attention": lambda: Apply(lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=True)[:, 0]),
    "RNN": lambda: recurrent(nn.RNN(WIDTH, WIDTH, nonlinearity="relu", bias=False, batch_first=True)),
    "GRU": lambda: recurrent(nn.GRU(WIDTH, WIDTH, batch_first=True)),
    "LSTM": lambda: recurrent(nn.LSTM(WIDTH, WIDTH, batch_first=True)),
    "LSTM cell": lambda: cell(nn.LSTMCell(WIDTH, WIDTH)),
    "sparse embedding": lambda: embedding(sparse=True),
    "norms": lambda: nn.Sequential(nn.BatchNorm1d(2), nn.GroupNorm(1, 2), nn.RMSNorm(WIDTH), nn.LayerNorm(WIDTH)),
    "instance norm": lambda: nn.InstanceNorm1d(2, affine=True, track_running_stats=True),
    "weight norm": lambda: parametrizations.weight_norm(linear()),
    "older weight norm": lambda: nn.utils.weight_norm(nn.Conv1d(2, 2, 3, padding=1)),
    "spectral norm, held still": lambda: parametrizations.spectral_norm(linear()).eval(),
    "older spectral norm, held still": lambda: nn.utils.spectral_norm(linear()).eval(),
    "orthogonal": lambda: parametrizations.orthogonal(linear()),
    "pruning": lambda: prune.l1_unstructured(linear(), "weight", 0.5),
    "activations": lambda: nn.Sequential(nn.PReLU(), nn.Hardsigmoid(inplace=True), nn.Mish(), nn.RReLU().eval()),
    "convolutions": lambda: on_images(nn.ConvTranspose2d(2, 2, 3), nn.Conv2d(2, 2, 1, groups=2), nn.MaxPool2d(2)),
}


def after_plain_sgd(network, episode, n_steps=2):
    """The query's outputs, with nothing of the kit's. This changes the network."""
    optimiser = torch.optim.SGD(network.parameters(), INNER_LR)
    for _ in range(n_steps):
        optimiser.zero_grad()
        F.cross_entropy(network(episode.support), episode.support_labels).backward()
        optimiser.step()
    return network(episode.query)


def build(make, shift=None):
    torch.manual_seed(1)
    network = around(make())
    for weight, change in zip(network.parameters(), shift or [], strict=False):
        weight.data += change
    return network


def slope_along(direction, network):
    return sum((weight.grad * each).sum() for weight, each in zip(network.parameters(), direction, strict=True)).item()


def finite_difference(loss, direction, step=1e-6):
    return (loss([step * each for each in direction]) - loss([-step * each for each in direction])) / (2 * step)


@pytest.mark.parametrize("name", RIGHT)
def test_every_form_has_the_meta_gradient_of_plain_sgd(name):
    batch, network = episodes(), build(RIGHT[name])
    parameters = list(network.parameters())
    direction = [torch.randn_like(weight) for weight in parameters]

    def loss(shift, n_steps):
        outputs = [after_plain_sgd(build(RIGHT[name], shift), episode, n_steps) for episode in batch.unbind()]
        return sum(map(F.cross_entropy, outputs, batch.query_labels)).item()

    model = maml.MAML(network, INNER_LR)
    for form, options in FORMS.items():
        n_steps = 1 if form == "traced" else 2  # tracing is slow
        scores = maml.MetaGradient(model, n_steps, **options, check=form == "batched")(batch)
        assert scores.query_loss.sum().item() == pytest.approx(loss(None, n_steps)), form
        expected = finite_difference(partial(loss, n_steps=n_steps), direction)
        assert slope_along(direction, network) == pytest.approx(expected, rel=1e-5), form
    assert maml.evaluate(model, batch, [2], 2).query_loss.sum().item() == pytest.approx(loss(None, 2))
    assert list(map(id, network.parameters())) == list(map(id, parameters))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM, partial(nn.LSTM, proj_size=2)])
@pytest.mark.parametrize("options", [{"bias": False, "batch_first": True}, {"bidirectional": True}, {"dropout": 1.0}])
def test_plain_recurrent_layers_give_torchs_outputs_and_states(kind, options):
    layer, x = kind(WIDTH, 3, 2, **options).double(), torch.randn(5, 2, WIDTH).double()
    _, state = layer(x)
    with PlainOperations():
        found = layer(x, state)
    torch.testing.assert_close(found, layer(x, state))


@pytest.mark.parametrize("kind", [nn.RNNCell, partial(nn.RNNCell, nonlinearity="relu"), nn.GRUCell, nn.LSTMCell])
def test_plain_cells_give_torchs_states(kind):
    layer, x = cell(kind(WIDTH, WIDTH)), torch.randn(5, 2, WIDTH)
    with PlainOperations():
        found = layer(x)
    torch.testing.assert_close(found, layer(x))


def noisy():
    return nn.Sequential(nn.Dropout(0.2), nn.RReLU(), nn.AlphaDropout(0.2), nn.Dropout1d(0.2))


@pytest.mark.parametrize("form", FORMS)
def test_with_noise_the_gradient_is_that_of_the_same_draws_and_each_call_draws_anew(form):
    batch, network = episodes(), build(noisy)
    start = [weight.detach().clone() for weight in network.parameters()]
    direction = [torch.randn_like(weight) for weight in start]
    meta_gradient = maml.MetaGradient(maml.MAML(network, INNER_LR), 1, **FORMS[form])

    def loss(shift):
        for weight, value, change in zip(network.parameters(), start, shift, strict=True):
            weight.data = value + change
        torch.manual_seed(2)
        return meta_gradient(batch).query_loss.sum().item()

    expected = finite_difference(loss, direction)  # its first call checks and traces, and so must draw nothing more
    first = loss([0] * len(start))
    assert slope_along(direction, network) == pytest.approx(expected, rel=1e-5)
    assert meta_gradient(batch).query_loss.sum().item() != pytest.approx(first)
    network.eval()
    assert torch.equal(meta_gradient(batch).query_loss, meta_gradient(batch).query_loss)


def test_evaluate_turns_dropout_off_and_restores_each_mode():
    batch, network = episodes(), build(lambda: nn.Sequential(noisy(), transformer(0.5)))
    network[0].eval()
    expected = [after_plain_sgd(copy.deepcopy(network).eval(), episode) for episode in batch.unbind()]
    model = maml.MAML(network, INNER_LR)
    modes = [layer.training for layer in model.modules()]
    for chunk_size in (1, 2):
        found = maml.evaluate(model, batch, [0, 2], chunk_size).query_loss[:, 1]
        torch.testing.assert_close(found, torch.stack(list(map(F.cross_entropy, expected, batch.query_labels))))
    assert [layer.training for layer in model.modules()] == modes


def generator_states(own):
    return torch.get_rng_state().tolist(), own.get_state().tolist(), random.getstate(), np.random.get_state()[1:3][1]


def test_the_check_disturbs_no_generator_and_evaluate_repeats_noise_that_stays_on():
    class Noise(nn.Module):
        def __init__(self):
            super().__init__()
            self.generator = torch.Generator().manual_seed(0)

        def forward(self, x):
            return F.dropout(x) + random.random() + np.random.rand() + torch.rand((), generator=self.generator)

    batch, results = episodes(), []
    for check in (True, False):
        network = build(Noise)
        random.seed(0), np.random.seed(0)
        scores = maml.MetaGradient(maml.MAML(network, INNER_LR), 1, check=check)(batch)
        results.append((scores.query_loss.tolist(), generator_states(network[1].generator)))
    assert results[0] == results[1]

    model = maml.MAML(around(Apply(F.dropout)), INNER_LR)
    first = maml.evaluate(model, batch, [1])
    torch.rand(1)
    torch.testing.assert_close(maml.evaluate(model, batch, [1]), first, rtol=0, atol=0)


def test_a_layer_in_both_parts_adapts_only_in_the_network():
    batch, network = episodes(), build(linear)
    direction = [torch.randn_like(weight) for weight in network.parameters()]

    def loss(shift):
        total = 0.0
        for episode in batch.unbind():
            moved = build(linear, shift)
            episode = episode._replace(support=moved[1](episode.support).detach(), query=moved[1](episode.query))
            total += F.cross_entropy(after_plain_sgd(moved, episode), episode.query_labels).item()
        return total

    for options in FORMS.values():
        maml.MetaGradient(maml.MAML(network, INNER_LR, shared=network[1]), 2, **options)(batch)
        assert slope_along(direction, network) == pytest.approx(finite_difference(loss, direction), rel=1e-5)


def test_a_transformer_with_a_padding_mask_is_evaluated_in_batches():
    encoder = nn.TransformerEncoder(transformer(), 1)
    layer = Apply(lambda x, encoder: encoder(x, src_key_padding_mask=x[..., 0].cumsum(1).abs() > 9), encoder)
    model, batch = maml.MAML(around(layer), INNER_LR), episodes()
    torch.testing.assert_close(maml.evaluate(model, batch, [1], 2), maml.evaluate(model, batch, [1], 1))


def test_a_pruned_network_can_be_saved_after_a_batched_update():
    network = build(RIGHT["pruning"])
    maml.MetaGradient(maml.MAML(network, INNER_LR), 2, chunk_size=2)(episodes())
    assert torch.equal(pickle.loads(pickle.dumps(network))[1].weight, network[1].weight)


class Cube(torch.autograd.Function):
    """x³, whose gradient is right but cut off from x."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x**3

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0].detach() ** 2 * gradient


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean()
        return x - self.mean


def with_backward_hook():
    layer = linear()
    layer.register_full_backward_hook(lambda *_: None)
    return layer


def with_gradient_hook():
    layer = linear()
    layer.weight.register_hook(lambda gradient: 2 * gradient)
    return layer


def with_closure():
    layer = linear()
    weight = layer.weight
    return Apply(lambda x, layer: layer(x) @ weight, layer)


def fused_layer_norm(x, norm):
    return torch.layer_norm(x, [WIDTH], norm.weight, norm.bias)


def branching(x):
    return x.sin() if x.sum() > 0 else x.cos()


CONTRADICTED = "Finite differences contradict"
REFUSED = {
    "lazy": (lambda: nn.LazyLinear(WIDTH), "looped", "LazyLinear is lazy.*Call the network"),
    "spectral norm": (lambda: parametrizations.spectral_norm(linear()), "looped", r"network\.1\..*_u' changes.*eval"),
    "older spectral norm": (lambda: nn.utils.spectral_norm(linear()), "batched", "'network.1.weight_u' changes"),
    "state": (RunningMean, "traced", "'network.1.mean' changes"),
    "max_norm": (lambda: embedding(max_norm=1), "looped", "F.normalize"),
    "scaled gradients": (lambda: embedding(scale_grad_by_freq=True), "looped", f"{CONTRADICTED}.*check=False"),
    "embedding bag": (lambda: embedding(nn.EmbeddingBag), "looped", "no second derivative.*first_order"),
    "backward hook": (with_backward_hook, "looped", "no backward hook"),
    "gradient hook": (with_gradient_hook, "looped", "'network.1.weight' has a hook"),
    "closure": (with_closure, "looped", "'network.1.layers.0.weight' is also used"),
    "checkpoint": (lambda: Apply(lambda x: checkpoint(torch.sin, x, use_reentrant=False)), "looped", "or checkpoint"),
    "wrong second derivative": (lambda: Apply(Cube.apply), "batched", CONTRADICTED),
    "wrong under vmap": (lambda: Apply(fused_layer_norm, nn.LayerNorm(WIDTH)), "batched", "contradict.*chunk_size=1"),
    "branch": (lambda: Apply(branching), "batched", "vmap cannot batch.*chunk_size=1"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_right_is_refused_with_the_way_out(name):
    make, form, message = REFUSED[name]
    network = around(make())
    with pytest.raises(ValueError, match=message):
        maml.MetaGradient(maml.MAML(network, INNER_LR), 2, **FORMS[form])(episodes())
    assert network[0].weight.grad is None


def test_a_wrong_layer_is_refused_under_an_inner_loop_of_ones_own_too():
    with pytest.raises(ValueError, match=CONTRADICTED):
        maml.MetaGradient(type("Mine", (maml.MAML,), {})(around(Apply(Cube.apply)), INNER_LR), 1)(episodes())


def test_a_packed_sequence_is_refused():
    def packed(x, layer):
        outputs, _ = layer(nn.utils.rnn.pack_padded_sequence(x, [2] * len(x), batch_first=True))
        return nn.utils.rnn.pad_packed_sequence(outputs, batch_first=True)[0]

    with pytest.raises((ValueError, RuntimeError)):
        maml.MetaGradient(maml.MAML(around(Apply(packed, nn.GRU(WIDTH, WIDTH))), INNER_LR), 1)(episodes())


def test_the_ways_out_work():
    batch = episodes()
    for name, model, options in [
        ("embedding bag", {"first_order": True}, {}),
        ("wrong second derivative", {"first_order": True}, {}),
        ("scaled gradients", {}, {"check": False}),
        ("branch", {}, {"chunk_size": 1}),
    ]:
        network = around(REFUSED[name][0]())
        maml.MetaGradient(maml.MAML(network, INNER_LR, **model), 1, **options)(batch)
        assert network[0].weight.grad.any()
    network = around(Apply(Cube.apply))
    maml.MetaGradient(maml.MAML(network[2:], INNER_LR, shared=network[:2]), 1)(batch)
    assert network[0].weight.grad.any()


def test_a_straight_through_estimator_trains_with_a_warning():
    network = around(Apply(lambda x: x + (x.sin() - x).detach()))
    with pytest.warns(UserWarning, match=r"a detach\(\) stops part of it"):
        maml.MetaGradient(maml.MAML(network, INNER_LR), 2)(episodes())
    assert network[0].weight.grad.any()


def test_a_branch_on_the_data_is_not_frozen_by_tracing():
    model, batch = maml.MAML(around(Apply(branching)), INNER_LR), episodes(6)
    with pytest.warns(UserWarning, match="runs uncompiled"):
        scores = maml.MetaGradient(model, 1, traced=True)(batch)
    torch.testing.assert_close(scores.query_loss, maml.evaluate(model, batch, [1]).query_loss[:, 0])


def test_pythons_noise_is_not_frozen_by_tracing():
    model, batch = maml.MAML(around(Apply(lambda x: x * random.random())), INNER_LR), episodes()
    meta_gradient = maml.MetaGradient(model, 1, traced=True)
    with pytest.warns(UserWarning) as caught:
        assert not torch.equal(meta_gradient(batch).query_loss, meta_gradient(batch).query_loss)
    assert "draws noise from outside" in str(caught[0].message)


def test_the_check_reaches_a_network_written_for_float32():
    gain, batch = torch.eye(WIDTH), episodes()
    network = around(Apply(lambda x: Cube.apply(x.float() @ gain))).float()
    batch = batch._replace(support=batch.support.float(), query=batch.query.float())
    with pytest.raises(ValueError, match=CONTRADICTED):
        maml.MetaGradient(maml.MAML(network, INNER_LR), 1)(batch)


def test_the_check_passes_kinks_padding_rows_and_layers_without_a_gradient():
    network, batch = around(nn.Sequential(nn.ReLU(), embedding(padding_idx=0))), episodes()
    network[0].bias = nn.Parameter(torch.zeros(WIDTH).double())
    batch.support[:, :3] = 0  # exactly on the ReLU's kink
    unreached = Apply(lambda x, layer: layer(x).detach(), linear().double())
    maml.MetaGradient(maml.MAML(network, INNER_LR), 2)(batch)
    maml.MetaGradient(maml.MAML(nn.Sequential(unreached, network), INNER_LR), 2)(batch)
    assert network[0].weight.grad.any() and not unreached.layers[0].weight.grad.any()


@pytest.mark.parametrize("shared", [None, linear().double()], ids=["alone", "after shared layers"])
def test_a_frozen_network_is_refused(shared):
    model = maml.MAML(around(linear()).requires_grad_(False), INNER_LR, shared)
    for call in (maml.MetaGradient(model, 1), lambda batch: maml.evaluate(model, batch, [1])):
        with pytest.raises(ValueError, match="frozen.*requires_grad_"):
            call(episodes())


def test_several_outputs_are_refused():
    with pytest.raises(ValueError, match="LSTM returns a tuple"):
        maml.evaluate(maml.MAML(nn.LSTM(WIDTH, 3).double(), INNER_LR), episodes(), [1])


def with_batch_norm():
    return nn.Sequential(nn.Flatten(), nn.Linear(2 * WIDTH, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 3)).double()


@pytest.mark.parametrize("chunk_size", [1, 2])
def test_a_lone_query_to_a_transductive_model_is_refused(chunk_size):
    model, batch = maml.MAML(with_batch_norm(), INNER_LR), episodes()
    maml.evaluate(model, batch, [1])
    lone = batch._replace(query=batch.query[:, :1], query_labels=batch.query_labels[:, :1])
    with pytest.raises(ValueError, match="Batch norm cannot.*inductive=True"):
        maml.evaluate(model, lone, [1], chunk_size)


def test_an_inductive_sequential_is_plain_sgd_then_the_supports_statistics():
    network, batch = with_batch_norm(), episodes()
    direction = [torch.randn_like(weight) for weight in network.parameters()]

    def loss(shift):
        total = 0.0
        for episode in batch.unbind():
            moved = copy.deepcopy(network)
            for weight, change in zip(moved.parameters(), shift, strict=True):
                weight.data += change
            after_plain_sgd(moved, episode)
            moved[2].running_var, moved[2].running_mean = torch.var_mean(moved[:2](episode.support).data, 0, False)
            total += F.cross_entropy(moved.eval()(episode.query), episode.query_labels).item()
        return total

    expected = finite_difference(loss, direction)
    for options in FORMS.values():
        maml.MetaGradient(maml.MAML(network, INNER_LR, inductive=True), 2, **options)(batch)
        assert slope_along(direction, network) == pytest.approx(expected, rel=1e-5)


def test_inductive_reaches_blocks_and_batch_norms_in_any_container():
    shared = nn.Sequential(nn.Unflatten(1, (1, 2)), Block(1, 2, stride=1), nn.BatchNorm2d(2), nn.Flatten(1, 2))
    network = nn.Sequential(transformer(), nn.Flatten(), nn.BatchNorm1d(16), nn.Linear(16, 3))
    model, batch = maml.MAML(network, INNER_LR, shared, inductive=True).double(), episodes()
    maml.MetaGradient(model, 1)(batch)
    support, labels, query, _ = batch.unbind()[0]
    alone, among_all = (next(model.predict(support, labels, each, [1], 3))[1] for each in (query[:1], query))
    torch.testing.assert_close(alone, among_all[:1])


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.TransformerEncoderLayer(WIDTH, 2, 4),
        lambda: recurrent(nn.GRU(WIDTH, WIDTH)),  # only later queries hear from earlier ones
        lambda: Apply(lambda x: x - 0.01 * x.mean(0)),
    ],
)
def test_an_inductive_model_whose_layer_mixes_examples_is_refused(make):
    model = maml.MAML(around(make()), INNER_LR, inductive=True)
    for call in (maml.MetaGradient(model, 1), lambda batch: maml.evaluate(model, batch, [1])):
        with pytest.raises(ValueError, match="queries inform each other.*batch_first"):
            call(episodes())


def test_an_inductive_network_whose_second_argument_means_something_else_is_refused():
    class Masked(nn.Sequential):
        def forward(self, x, mask=None):
            return super().forward(x if mask is None else x * mask)

    with pytest.raises(ValueError, match="Masked gets the number.*keyword-only"):
        maml.MetaGradient(maml.MAML(Masked(around(linear())), INNER_LR, inductive=True), 1)(episodes())
