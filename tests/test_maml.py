import copy
import gc
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fslkit import maml
from fslkit.datasets.episodes import EpisodeSampler, TaskSetSampler
from fslkit.datasets.images import Classes
from fslkit.maml._convolutions import QuickConvolutions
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
    maml.MetaGradient(model, inner_steps, **options)(batch)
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
    gradients(model, batch)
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
        maml.MetaGradient(model, 1)(tasks.sample(2, generator))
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


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize(("size", "stride", "padding"), [(7, 2, 1), (6, 2, 1), (5, 1, 1), (6, 2, 0), (4, 2, 0)])
def test_quick_convolutions_have_torchs_first_and_second_derivatives(dtype, size, stride, padding):
    # Small whole numbers keep bfloat16 nearly exact.
    inputs = [torch.randint(-1, 2, shape).to(dtype).requires_grad_() for shape in [(2, 3, size, size), (4, 3, 3, 3)]]

    def derivatives():
        maps = F.conv2d(*inputs, stride=stride, padding=padding)
        first = torch.autograd.grad(maps.square().sum(), inputs, create_graph=True)
        return maps, *first, *torch.autograd.grad(sum(part.square().sum() for part in first), inputs)

    with QuickConvolutions():
        found = derivatives()
    assert "Convolution" not in found[0].grad_fn.name()
    for ours, theirs in zip(found, derivatives(), strict=True):
        assert (ours - theirs).norm() <= (0.02 if dtype == torch.bfloat16 else 1e-12) * theirs.norm()


@pytest.mark.filterwarnings("error:Compiling failed")
@pytest.mark.parametrize("chunk_size", [1, 2])
def test_compiled_gradient_equals_the_eager_one_on_new_weights_and_episodes(chunk_size, generator):
    model = maml.MAML(Network(Block(1, 2), Block(2, 2), nn.Flatten(), nn.Linear(8, 3)), 0.1)
    compiled = maml.MetaGradient(model, 1, chunk_size, compiled=True)
    compiled(episodes(generator, dtype=torch.float32))
    torch.optim.SGD(model.parameters(), 0.1).step()
    batch = episodes(generator, dtype=torch.float32)
    compiled(batch)
    found = torch.cat([weight.grad.flatten() for weight in model.network.parameters()])
    torch.testing.assert_close(found, gradients(model, batch, 1), atol=1e-4, rtol=1e-3)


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
    early, late = len(live_tensors_after(2)), len(live_tensors_after(200))  # inside an assert, pytest keeps the lists
    assert early == late


def test_presets_follow_their_sources():
    five, twenty, paper = maml.preset(), maml.preset(n_way=20, n_shot=1), maml.preset("paper", n_shot=1)
    assert (five.inner_lr, five.inner_steps, five.eval_steps, five.n_episodes, five.n_updates) == (0.4, 1, 3, 32, 3400)
    assert (twenty.inner_lr, twenty.inner_steps, twenty.n_episodes, twenty.n_updates) == (0.1, 5, 16, 6800)
    assert (paper.inner_lr, paper.n_query, paper.n_updates, paper.rotations) == (2.0, 1, 60_000, True)
    assert maml.preset(n_way=20, inner_lr=0.3).inner_lr == 0.3


@pytest.mark.parametrize("name", ["study", "paper", "best"])
@pytest.mark.parametrize("anil", [False, True])
def test_every_preset_builds_a_model_whose_whole_network_learns(name, anil, generator):
    model = maml.build_model(maml.preset(name, n_way=3, anil=anil))
    maml.MetaGradient(model, 1)(episodes(generator, n=1, size=28, dtype=torch.float32))
    assert all(weight.grad.any() for weight in model.parameters() if weight.requires_grad)
    assert any(name.endswith("scale") for name in model.adapted) != anil


def test_a_claim_compares_only_the_sources_own_protocol():
    study, best = maml.preset(), maml.preset("best")
    claim = maml.claim("study", study, study, 100)
    assert claim["comparable"] and claim["published"] == 98.02 and "transductive" in claim["protocol"]
    for change in ({"n_epochs": 99}, {"rotations": True}, {"eval_steps": 10}, {"n_episodes": 2}):
        assert not maml.claim("study", replace(study, **change), replace(study, **change), 100)["comparable"]
    claim = maml.claim("best", best, replace(best, n_way=5, n_shot=5), 100)
    assert claim["comparable"] and claim["published"] == 99.9
    assert not maml.claim("best", best, replace(best, n_way=5, split="study"), 100)["comparable"]
