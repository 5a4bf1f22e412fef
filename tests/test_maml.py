import copy
import gc
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fslkit import maml
from fslkit.datasets.episodes import Episodes, EpisodeSampler, TaskSetSampler
from fslkit.datasets.images import Classes
from fslkit.maml import chunks, outer
from fslkit.maml.autodiff.convolutions import QuickConvolutions
from fslkit.maml.autodiff.patches import PatchConvolutions
from fslkit.maml.networks import Block, Network


def episodes(generator, n=2, size=8, n_way=3, n_shot=2, dtype=torch.float64):
    examples = torch.rand(6, 5, 1, size, size, generator=generator, dtype=dtype)
    return EpisodeSampler(Classes(examples, tuple("abcdef"), "noise"), n_way, n_shot, 2).sample(n, generator)


def small(kind=maml.MAML, shared=False, **options):
    layers = [Block(1, 3), Block(3, 4, stride=1, pool=True), nn.Flatten()]
    layers += [] if kind is maml.ProtoMAML else [nn.Linear(16, 3)]
    return kind(Network(*layers[shared:]), 0.1, shared=Network(layers[0]) if shared else None, **options).double()


def plain_network():
    return nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(108, 3)).double()


def gradients(model, batch, inner_steps=2, **options):
    maml.MetaGradient(model, inner_steps, **{"check": False} | options)(batch)
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])


VARIANTS = {
    "plain": {},
    "learned rates": {"learn_rates": True},
    "shared layers": {"shared": True},
    "inductive": {"inductive": True, "shared": True},
    "prototypes": {"kind": maml.ProtoMAML, "inductive": True, "learn_rates": True, "shared": True},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_meta_gradient_equals_finite_differences(variant, generator):
    model, batch = small(**VARIANTS[variant]), episodes(generator)
    gradients(model, batch, check=True)
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            direction, losses = torch.randn_like(weight), []
            for step in (1e-6, -1e-6):
                moved = copy.deepcopy(model)
                moved.get_parameter(name).data += step * direction
                losses.append(maml.evaluate(moved, batch, [2]).query_loss.sum().item())
            assert (weight.grad * direction).sum().item() == pytest.approx((losses[0] - losses[1]) / 2e-6, abs=1e-6)


@pytest.mark.parametrize("variant", VARIANTS)
def test_vmap_gives_the_loops_gradient_and_scores(variant, generator):
    model, batch = small(**VARIANTS[variant]), episodes(generator, n=5)
    torch.testing.assert_close(gradients(model, batch, chunk_size=2), gradients(model, batch, chunk_size=1))
    torch.testing.assert_close(maml.evaluate(model, batch, [0, 2], 5), maml.evaluate(model, batch, [0, 2], 1))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("variant", "bfloat16"), [("plain", False), ("prototypes", False), ("plain", True)])
def test_a_traced_chunk_gives_the_plain_loops_gradient(variant, bfloat16, generator):
    dtype, tolerance = (torch.float32, 0.2) if bfloat16 else (torch.float64, 1e-10)
    model, batch = small(**VARIANTS[variant]).to(dtype), episodes(generator, n=8, dtype=dtype)
    found = gradients(model, batch, 1, traced=True, bfloat16=bfloat16)
    expected = gradients(model, batch, 1, chunk_size=1)
    assert (found - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(
    "norm",
    [
        nn.BatchNorm2d(3),
        nn.BatchNorm2d(3, affine=False),
        nn.InstanceNorm2d(3, affine=True),
        nn.LayerNorm([6, 6]),
        nn.GroupNorm(1, 3),
        nn.RMSNorm(6),
    ],
    ids=repr,
)
def test_vmap_gives_the_loops_gradient_through_stock_norms(norm, generator):
    network, batch = plain_network(), episodes(generator)
    network[1] = norm.double()
    for weight in norm.parameters():
        nn.init.normal_(weight)
    model = maml.MAML(network, 0.1)
    torch.testing.assert_close(gradients(model, batch, chunk_size=2), gradients(model, batch, chunk_size=1))


def test_first_order_is_the_query_gradient_after_ordinary_sgd(generator):
    network, batch = plain_network(), episodes(generator, n=1)
    adapted, episode = copy.deepcopy(network), batch.unbind()[0]
    optimiser = torch.optim.SGD(adapted.parameters(), 0.25)
    for _ in range(2):
        F.cross_entropy(adapted(episode.support), episode.support_labels).backward()
        optimiser.step()
        optimiser.zero_grad()
    F.cross_entropy(adapted(episode.query), episode.query_labels).backward()
    expected = torch.cat([weight.grad.flatten() for weight in adapted.parameters()])
    torch.testing.assert_close(gradients(maml.MAML(network, 0.25, first_order=True), batch), expected)
    assert not torch.allclose(gradients(maml.MAML(network, 0.25), batch), expected, atol=1e-3)


@pytest.mark.parametrize("first_order", [False, True])
def test_meta_gradient_equals_learn2learns(first_order, generator):
    algorithms = pytest.importorskip("learn2learn.algorithms")
    network, batch = plain_network(), episodes(generator, n=3)
    theirs = algorithms.MAML(copy.deepcopy(network), lr=0.25, first_order=first_order)
    for episode in batch.unbind():
        learner = theirs.clone()
        for _ in range(2):
            learner.adapt(F.cross_entropy(learner(episode.support), episode.support_labels))
        F.cross_entropy(learner(episode.query), episode.query_labels).backward()
    expected = torch.cat([weight.grad.flatten() for weight in theirs.parameters()])
    torch.testing.assert_close(gradients(maml.MAML(network, 0.25, first_order=first_order), batch), expected)


def test_training_on_a_learn2learn_task_set_lowers_the_loss(generator):
    data = pytest.importorskip("learn2learn.data")
    classes = torch.arange(8).repeat_interleave(6)
    pool = data.MetaDataset(torch.utils.data.TensorDataset(torch.eye(8)[classes] + 0.1 * torch.randn(48, 8), classes))
    task_set = data.Taskset(pool, [data.transforms.FusedNWaysKShots(pool, n=3, k=4), data.transforms.LoadData(pool)])
    tasks = TaskSetSampler(task_set, n_shot=1)
    first, again = (tasks.sample(8, torch.Generator().manual_seed(1)) for _ in range(2))
    assert torch.equal(first.query, again.query) and first.query.shape == (8, 9, 8)
    assert torch.equal(first.support.argmax(-1).repeat_interleave(3, 1), first.query.argmax(-1))

    model = maml.MAML(nn.Linear(8, 3), 0.5, learn_rates=True)
    before, optimiser = maml.evaluate(model, first, [1]).query_loss.mean(), torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(20):
        maml.MetaGradient(model, 1, check=False)(tasks.sample(2, generator))
        optimiser.step()
    assert maml.evaluate(model, first, [1]).query_loss.mean() < before / 2
    with pytest.raises(ValueError, match=r"n_shot=4 .* \[4, 4, 4\]"):
        TaskSetSampler(task_set, n_shot=4).sample(1, generator)


def test_frozen_and_unused_parameters_pass_through(generator):
    network, batch = plain_network(), episodes(generator)
    network[0].requires_grad_(False)
    as_shared = maml.MAML(copy.deepcopy(network[1:]), 0.1, shared=copy.deepcopy(network[0]))
    network.unused = nn.Parameter(torch.ones(2).double())
    found = gradients(maml.MAML(network, 0.1), batch)
    assert network[0].weight.grad is None and not network.unused.grad.any()
    torch.testing.assert_close(found[2:], gradients(as_shared, batch))


@pytest.mark.parametrize("n_in", [1, 3])
@pytest.mark.parametrize("n_support", [None, 3])
@pytest.mark.parametrize(("stride", "padding", "pool"), [(2, 1, False), (2, 0, False), (1, 1, True)])
def test_block_equals_convolution_then_batch_norm(n_in, n_support, stride, padding, pool):
    block, images = Block(n_in, 4, stride, padding, pool).double(), torch.rand(5, n_in, 8, 8).double()
    nn.init.normal_(block.scale), nn.init.normal_(block.shift)
    maps = F.conv2d(images, block.weight, torch.randn(4).double(), stride, padding).detach()
    variance, mean = torch.var_mean(maps[:n_support], (0, 2, 3), correction=0)
    expected = F.batch_norm(maps, mean, variance, block.scale, block.shift).relu()
    torch.testing.assert_close(block(images, n_support), F.max_pool2d(expected, 2) if pool else expected)


@pytest.mark.parametrize("variant", ["plain", "inductive", "prototypes"])
def test_only_an_inductive_model_answers_a_query_the_same_alone(variant, generator):
    model, episode = small(**VARIANTS[variant]), episodes(generator).unbind()[0]

    def answer(query):
        return next(model.predict(episode.support, episode.support_labels, query, [2], n_way=3))[1][0]

    assert torch.allclose(answer(episode.query), answer(episode.query[:1])) == model.inductive


def test_bfloat16_keeps_the_gradients_direction(generator):
    model, batch = small().float(), episodes(generator, n=8, dtype=torch.float32)
    rough, exact = gradients(model, batch, 1, bfloat16=True), gradients(model, batch, 1)
    assert F.cosine_similarity(rough, exact, 0) > 0.98 and not torch.equal(rough, exact)


@pytest.mark.parametrize("context", [QuickConvolutions, PatchConvolutions])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize(("size", "stride", "padding"), [(7, 2, 1), (6, 2, 1), (5, 1, 1), (6, 2, 0), (4, 2, 0)])
def test_quick_convolutions_have_torchs_first_and_second_derivatives(context, dtype, size, stride, padding):
    # Small whole numbers keep bfloat16 nearly exact.
    inputs = [torch.randint(-1, 2, shape).to(dtype).requires_grad_() for shape in [(2, 3, size, size), (4, 3, 3, 3)]]

    def derivatives():
        maps = F.conv2d(*inputs, stride=stride, padding=padding)
        first = torch.autograd.grad(maps.square().sum(), inputs, create_graph=True)
        return maps, *first, *torch.autograd.grad(sum(part.square().sum() for part in first), inputs)

    with context():
        found = derivatives()
    assert "Convolution" not in found[0].grad_fn.name()
    for ours, theirs in zip(found, derivatives(), strict=True):
        assert (ours - theirs).norm() <= (0.02 if dtype == torch.bfloat16 else 1e-12) * theirs.norm()


@pytest.mark.filterwarnings("error:Training runs uncompiled")
@pytest.mark.parametrize(("chunk_size", "form"), [(1, "compiled"), (2, "traced")])
def test_compiled_gradient_equals_the_eager_one_on_new_weights_and_episodes(chunk_size, form, generator):
    model = maml.MAML(Network(Block(1, 2), Block(2, 2), nn.Flatten(), nn.Linear(8, 3)), 0.1).using(query_loss)
    compiled = maml.MetaGradient(model, 1, chunk_size, check=False, **{form: True})
    compiled(episodes(generator, dtype=torch.float32))
    torch.optim.SGD(model.parameters(), 0.1).step()
    batch = episodes(generator, dtype=torch.float32)
    compiled(batch)
    found = torch.cat([weight.grad.flatten() for weight in model.network.parameters()])
    torch.testing.assert_close(found, gradients(model.using(None), batch, 1), atol=1e-4, rtol=1e-3)


def test_a_machine_without_a_compiler_still_trains(generator, monkeypatch, tmp_path):
    from torch._inductor import config

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    model, batch = maml.MAML(nn.Sequential(nn.Flatten(), nn.Linear(64, 3)).double(), 0.1), episodes(generator)
    with config.patch({"cpp.cxx": (str(tmp_path / "absent"),)}), pytest.warns(UserWarning, match="runs uncompiled"):
        found = gradients(model, batch, compiled=True)
    torch.testing.assert_close(found, gradients(model, batch))


def test_no_tensor_outlives_its_update(generator):
    model, batch = maml.MAML(plain_network(), 0.1), episodes(generator, n=1)
    meta_gradient, optimiser = maml.MetaGradient(model, 1), torch.optim.Adam(model.parameters())

    def live_tensors_after(n_updates):
        for _ in range(n_updates):
            scores = [*meta_gradient(batch), *maml.evaluate(model, batch, [1])]
            optimiser.step()
            assert not any(score.requires_grad for score in scores)
        gc.collect()
        return [thing for thing in gc.get_objects() if issubclass(type(thing), torch.Tensor)]

    _held = live_tensors_after(0)  # so that no earlier test's tensor can go, and change the count
    early, late = len(live_tensors_after(2)), len(live_tensors_after(20))  # inside an assert, pytest keeps the lists
    assert early == late


def test_presets_follow_their_sources():
    five, twenty, paper = maml.preset(), maml.preset(n_way=20, n_shot=1), maml.preset("paper", n_shot=1)
    assert (five.inner_lr, five.inner_steps, five.eval_steps, five.n_episodes, five.n_updates) == (0.4, 1, 3, 32, 3400)
    assert (twenty.inner_lr, twenty.inner_steps, twenty.n_episodes, twenty.n_updates) == (0.1, 5, 16, 6800)
    assert (paper.inner_lr, paper.n_query, paper.n_updates, paper.split) == (2.0, 1, 60_000, "rotated")
    assert maml.preset(n_way=20, inner_lr=0.3).inner_lr == 0.3


@pytest.mark.parametrize("name", ["study", "paper", "best"])
@pytest.mark.parametrize("anil", [False, True])
def test_every_preset_builds_a_model_whose_whole_network_learns(name, anil, generator):
    model = maml.build_model(maml.preset(name, n_way=3, anil=anil))
    maml.MetaGradient(model, 1)(episodes(generator, n=1, size=28, dtype=torch.float32))
    assert all(weight.grad.any() for weight in model.parameters() if weight.requires_grad)
    assert any(model.network.get_parameter(name).ndim == 4 for name in model.adapted) != anil  # the filters


def test_the_papers_norms_learn_only_a_shift_and_only_in_the_outer_loop():
    model = maml.build_model(maml.preset("paper", learn_rates=True))
    assert [*model.rates()] == ["0.weight", "1.weight", "2.weight", "3.weight", "6.weight", "6.bias"]
    assert all(block.shift.requires_grad and not block.scale.requires_grad for block in [*model.network][:4])
    assert model.network[6].weight.std().item() == pytest.approx(1, abs=0.2)


def test_the_papers_test_episodes_turn_each_class_as_a_whole_and_never_repeat_a_character(generator):
    examples = torch.zeros(5, 2, 1, 2, 2)
    examples[:, :, 0, 0, 0] = torch.arange(1.0, 6)[:, None]  # one corner holds the character's number
    batch = maml.sampler(Classes(examples, tuple("abcde"), "corners"), maml.preset("paper", n_shot=1)).sample(
        200, generator
    )
    assert torch.equal(batch.support, batch.query)
    assert (batch.support.flatten(2).sum(2).sort().values == torch.arange(1, 6)).all()
    shares = (batch.support > 0).float().mean((0, 1)).flatten()
    assert shares.tolist() == pytest.approx([0.25] * 4, abs=0.05)


@pytest.mark.parametrize(("preset", "n_way", "size"), [("paper", 5, 16), ("study", 5, 1), ("study", 20, 1)])
def test_a_cpu_batches_only_small_episodes(preset, n_way, size, generator):
    recipe = maml.preset(preset, n_way=n_way, n_shot=1)
    classes = Classes(torch.zeros(20, 20, 1, 28, 28), tuple(map(str, range(20))), "blank")
    batch = maml.sampler(classes, recipe).sample(recipe.n_episodes, generator)
    assert chunks.fastest_size(maml.build_model(recipe), batch) == size
    assert chunks.fastest_size(nn.Linear(1000, 1000), batch) == 1  # whose copies would overflow the cache


def test_by_default_a_function_that_vmap_cannot_batch_is_looped(generator):
    def branching(model, weights, episode, n_steps):
        return query_loss(model, weights, episode, n_steps if episode.support.mean() > 0.5 else 1)

    model, batch = small().using(branching), episodes(generator, n=6)
    torch.testing.assert_close(gradients(model, batch), gradients(model, batch, chunk_size=1))
    torch.testing.assert_close(maml.evaluate(model, batch, [2]), maml.evaluate(model, batch, [2], 1))
    with pytest.raises(ValueError, match="chunk_size=1"):
        gradients(model, batch, chunk_size=2)


def test_by_default_episodes_never_share_noise_from_outside_torch(generator):
    noise = random.Random(0)

    def noisy(model, weights, episode, n_steps):
        return query_loss(model, weights, episode._replace(query=episode.query * noise.uniform(0, 1e-3)), n_steps)

    same = Episodes(*(part.expand(4, *part.shape[1:]) for part in episodes(generator, n=1)))
    losses = maml.MetaGradient(small().using(noisy), 1)(same).query_loss
    assert len(losses.unique()) == 4


def query_loss(model, weights, episode, n_steps):
    """MAML as a user would write it."""

    def support_loss(weights):
        return F.cross_entropy(model.support_outputs(weights, episode), episode.support_labels)

    for _ in range(n_steps):
        steps = torch.func.grad(support_loss)(weights)
        weights = {name: weights[name] - rate * steps[name] for name, rate in model.rates().items()}
    logits = model.query_outputs(weights, episode)
    return F.cross_entropy(logits, episode.query_labels), logits


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_plain_function_gives_the_built_in_loops_gradient_and_scores_in_every_variant(variant, generator):
    stock, batch = small(**VARIANTS[variant]), episodes(generator)
    model = copy.deepcopy(stock).using(query_loss)
    expected = gradients(stock, batch)
    for chunk_size in (1, 2):
        torch.testing.assert_close(gradients(model, batch, chunk_size=chunk_size, check=chunk_size == 2), expected)
        torch.testing.assert_close(maml.evaluate(model, batch, [0, 2], chunk_size), maml.evaluate(stock, batch, [0, 2]))
    inputs = batch.unbind()[0][:3]
    torch.testing.assert_close(*(list(each.predict(*inputs, [0, 2], 3)) for each in (model, stock)))


def test_a_function_needs_no_inner_loop(generator):
    def nearest_mean(model, weights, episode, n_steps):
        means = model.support_outputs(weights, episode).unflatten(0, (3, -1)).mean(1)
        logits = -(model.query_outputs(weights, episode)[:, None] - means).square().sum(2)
        return F.cross_entropy(logits, episode.query_labels), logits

    network, batch = nn.Sequential(nn.Flatten(), nn.Linear(64, 5)).double(), episodes(generator)
    found = gradients(maml.MAML(network, 0.1).using(nearest_mean), batch, chunk_size=2)
    means = network(batch.support.flatten(0, 1)).view(2, 3, 2, 5).mean(2)
    logits = -torch.cdist(network(batch.query.flatten(0, 1)).view(2, 6, 5), means).square()
    expected = torch.autograd.grad(2 * F.cross_entropy(logits.mT, batch.query_labels), list(network.parameters()))
    torch.testing.assert_close(found, torch.cat([each.flatten() for each in expected]))


class Halved(maml.MAML):
    def inner_update(self, weights, gradients, step):
        return super().inner_update(weights, {name: each / 2 for name, each in gradients.items()}, step)


@pytest.mark.parametrize(
    ("options", "name"),
    [({"kind": Halved}, "inner_update"), ({"first_order": True}, "first_order"), ({"loss": F.nll_loss}, "loss")],
)
def test_a_function_that_would_pass_over_the_models_own_choice_is_refused(options, name, generator):
    model, batch = small(**options).using(query_loss), episodes(generator)
    for call in (lambda: gradients(model, batch), lambda: maml.evaluate(model, batch, [1])):
        with pytest.raises(ValueError, match=f"its own `{name}`, which query_loss never uses"):
            call()


def test_a_function_that_returns_only_its_loss_is_refused(generator):
    with pytest.raises(ValueError, match="must return two things"):
        gradients(small().using(lambda *inputs: query_loss(*inputs)[0]), episodes(generator))


def pretrained_body(**options):
    body = nn.Sequential(nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3, **options), nn.Tanh(), nn.Flatten()).double()
    for _ in range(3):
        body(3 + torch.rand(4, 1, 8, 8).double())
    return body


FREEZING = {
    "frozen, in evaluation mode": lambda: pretrained_body().requires_grad_(False).eval(),
    "frozen": lambda: pretrained_body().requires_grad_(False),
    "frozen, with no weights in its norm": lambda: pretrained_body(affine=False).requires_grad_(False),
}


@pytest.mark.parametrize("inductive", [False, True])
@pytest.mark.parametrize("name", FREEZING)
def test_a_frozen_body_keeps_and_uses_its_statistics(name, inductive, generator):
    body, head, batch = FREEZING[name](), nn.Linear(108, 3).double(), episodes(generator)
    before = copy.deepcopy(body).eval()
    support, query = (before(images.flatten(0, 1)).unflatten(0, (2, -1)) for images in (batch.support, batch.query))
    expected = gradients(maml.MAML(head, 0.1), batch._replace(support=support, query=query))
    for model in (
        maml.MAML(head, 0.1, shared=body, inductive=inductive),
        maml.MAML(nn.Sequential(body, head), 0.1, inductive=inductive),
    ):
        torch.testing.assert_close(gradients(model.train(), batch, chunk_size=2, check=True), expected)
    torch.testing.assert_close(body.state_dict(), before.state_dict())


def test_a_norm_that_trains_uses_each_episodes_statistics_and_its_own_are_left_alone(generator):
    network, batch = nn.Sequential(pretrained_body(), nn.Linear(108, 3).double()), episodes(generator)
    before, without = copy.deepcopy(network), copy.deepcopy(network)
    without[0][1].running_mean = without[0][1].running_var = without[0][1].num_batches_tracked = None
    model, plain = maml.MAML(network, 0.1), maml.MAML(without, 0.1)
    torch.testing.assert_close(gradients(model, batch), gradients(plain, batch))
    torch.testing.assert_close(maml.evaluate(model, batch, [1]), maml.evaluate(plain, batch, [1]))
    torch.testing.assert_close(network.state_dict(), before.state_dict())
    assert model.state_dict().keys() == plain.state_dict().keys()


def test_a_state_dict_says_which_statistics_a_model_uses(generator):
    batch = episodes(generator)

    def around(body):
        return maml.MAML(nn.Sequential(body, nn.Linear(108, 3).double()), 0.1)

    for saved_mode, built_mode in [(True, False), (False, True)]:
        saved, built = (around(pretrained_body().train(mode)) for mode in (saved_mode, built_mode))
        built.load_state_dict(saved.state_dict())
        torch.testing.assert_close(maml.evaluate(built, batch, [1]), maml.evaluate(saved, batch, [1]))


def test_a_task_sets_labels_are_dealt_afresh_in_each_episode(generator):
    class SameClasses:
        def sample(self):
            classes = torch.tensor([7, 2, 9]).repeat(2)
            return classes[:, None].float(), classes

    batch = TaskSetSampler(SameClasses(), n_shot=1).sample(300, generator)
    assert torch.equal(batch.support, batch.query) and (batch.support_labels == torch.arange(3)).all()
    shares = (batch.support[..., 0] == 2).float().mean(0)  # how often the class 2 has each label
    assert shares.tolist() == pytest.approx([1 / 3] * 3, abs=0.1)


class Rooted(maml.MAML):
    def inner_update(self, weights, gradients, step):
        scaled = {name: each / (each.square().sqrt() + 1e-8) for name, each in gradients.items()}
        return super().inner_update(weights, scaled, step)


@pytest.mark.parametrize("check", [True, False])
def test_a_meta_gradient_that_is_not_finite_never_reaches_the_optimiser(check, generator):
    batch, network = episodes(generator), nn.Sequential(nn.Flatten(), nn.Linear(64, 3)).double()
    batch.support[..., 0] = 0  # so that some weights have a gradient of 0
    with pytest.raises(ValueError, match="square root of a gradient that is 0"):
        gradients(Rooted(network, 0.1), batch, check=check)
    with pytest.raises(ValueError, match="lower inner_lr"):
        gradients(maml.MAML(network, torch.inf), batch, check=check)
    batch.query[1, 0] = torch.nan
    with pytest.raises(ValueError, match="the episodes hold NaN"):
        gradients(maml.MAML(network, 0.1), batch, check=check)
    assert network[1].weight.grad is None


@pytest.mark.parametrize("chunk_size", [1, 2])
def test_outputs_that_are_nan_have_no_accuracy(chunk_size, generator):
    batch = episodes(generator)
    batch.support[1, 0] = torch.nan
    scores = maml.evaluate(small(), batch, [1], chunk_size)
    assert scores.query_accuracy[:, 0].isnan().tolist() == [False, True]


def test_on_a_gpu_the_chunk_shrinks_until_it_fits_the_memory(generator, monkeypatch):
    model, batch = small(), episodes(generator, n=7)
    expected, expected_scores = gradients(model, batch, 1), maml.evaluate(model, batch, [1])
    score, tried = outer._score, []

    def score_two_at_most(model, weights, chunk, *options):
        tried.append(len(chunk.support))
        if tried[-1] > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return score(model, weights, chunk, *options)

    monkeypatch.setattr(outer, "_score", score_two_at_most)
    meta_gradient = maml.MetaGradient(model, 1, check=False)
    meta_gradient(batch), meta_gradient(batch)
    assert tried == [7, 4, 2, 2, 2, 1, 2, 2, 2, 1]
    torch.testing.assert_close(torch.cat([weight.grad.flatten() for weight in model.network.parameters()]), expected)
    torch.testing.assert_close(maml.evaluate(model, batch, [1]), expected_scores)
    with pytest.raises(torch.OutOfMemoryError):
        gradients(model, batch, chunk_size=3)
