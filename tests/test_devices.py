"""Every method on a stand-in accelerator.

The stand-in changes torch for the rest of its process. So a plain run of this file holds the tests of `choose_device`,
and one that starts the others in a new process. To run those directly: `FSLKIT_STAND_IN=1 pytest tests/test_devices.py`
"""

import copy
import io
import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import stand_in_device
import torch
from stand_in_device import stand_in
from torch import nn

from fslkit import devices, firth, maml, moca
from fslkit.datasets import streams
from fslkit.datasets.episodes import EpisodeSampler
from fslkit.datasets.images import Classes
from fslkit.firth import calibration, converged
from fslkit.maml import chunks
from fslkit.maml.networks import Block, Network
from fslkit.moca import filter
from fslkit.runs import machine

OWN_PROCESS = os.environ.get("FSLKIT_STAND_IN") == "1"
CPU = torch.device("cpu")


def seeded():
    return torch.Generator().manual_seed(0)


def sampler(*shape):
    examples = torch.rand(6, 1, *shape) + torch.rand(6, 8, *shape)
    return EpisodeSampler(Classes(examples, tuple("abcdef"), "noise"), n_way=3, n_shot=2, n_query=4)


def gradients(model):
    return [weight.grad for weight in model.parameters() if weight.grad is not None]


# Each use takes a device, and returns its results.


def use_maml(device, kind, chunk_size):
    episodes, body = sampler(1, 8, 8), [Block(1, 3), Block(3, 4, stride=1, pool=True), nn.Flatten()]
    if kind == "prototypes":
        model = maml.ProtoMAML(Network(*body[1:]), 0.1, shared=Network(body[0]), learn_rates=True, inductive=True)
    else:
        model = maml.MAML(Network(*body, nn.Linear(16, 3)), 0.1)
    model, batch = model.to(device), episodes.sample(2, seeded()).to(device)
    scores = maml.MetaGradient(model, 1, chunk_size)(batch)
    torch.optim.SGD(model.parameters(), 0.1).step()
    fresh = maml.evaluate_fresh(model, episodes, 2, [1], seeded(), chunk_size)
    return scores, gradients(model), maml.evaluate(model, batch, [0, 2], chunk_size), fresh


def learner_and_stream(kind, device, length=4):
    """A learner, and inputs and labels (2, length, ...) that suit it."""
    labels, (x, y) = torch.randint(2, (2, length)), torch.randn(2, 2, length, 4)
    parts = {
        "alpaca": lambda: (moca.ALPaCA(moca.curve_encoder(3), 3, noise=1), x[..., :1], y[..., :1]),
        "pcoc": lambda: (moca.PCOC(nn.Linear(4, 2), 2, n_way=2, noise=1), x, labels),
        "cnp": lambda: (moca.CNP(4), x, labels),
        "lstm": lambda: (moca.LSTMLearner(), x, y),
        "known classes": lambda: (moca.KnownClasses(4, 3), x, labels),
        "forecaster": lambda: (moca.Forecaster(), torch.rand(2, length, 12), 0.1 * y),
    }[kind]()
    return [part.to(device) for part in parts]


LEARNERS = ["alpaca", "pcoc", "cnp", "lstm", "known classes", "forecaster"]


def use_filter(device, kind):
    learner, x, y = learner_and_stream(kind, device)
    hazard = torch.tensor(0.2, device=device, requires_grad=True)
    trace = moca.run_filter(learner, x, y, hazard, seeded())
    trace.losses().mean().backward()
    oracle = trace.given(torch.tensor([0, 1, 0, 1]).expand(2, -1))
    return trace, trace.given(2).losses(), oracle.losses(), hazard.grad, gradients(learner)


def use_hazard_on_the_cpu(device):
    return moca.run_filter(*learner_and_stream("alpaca", device), torch.tensor(0.2), seeded())


def use_online(device, kind):
    learner, x, y = learner_and_stream(kind, device)
    online = moca.Online(learner, 0.2, n_hypotheses=3)
    labels = [y[0, 0], None, y[0, 2], y[0, 3]]
    return [
        (online.predict(x_t), online.update(x_t, y_t), online.run_length) for x_t, y_t in zip(x[0], labels, strict=True)
    ]


def use_classify(device, rule):
    stream = streams.join([(torch.randn(n, 4), torch.randint(2, (n,))) for n in (4, 3)]).to(device)
    cnp = moca.CNP(4).to(device)
    classified = moca.classify(cnp, stream, rule, seeded())
    classified.log_probabilities.mean().backward()
    return classified, gradients(cnp)


def use_clustering(device):
    learner = moca.KnownClasses(2, 2).to(device)
    learner.cluster(torch.randn(30, 2).to(device), seed=0)
    return learner.state_dict()


def use_forecast(device, hazard):
    learner, given = moca.LSTMLearner().to(device), torch.rand(2, 3, 4).to(device)
    return moca.forecast(learner, given, 5, hazard, seeded()), moca.predict_moves(learner, given, hazard, seeded())


def use_missing_label(device):
    learner, x, y = learner_and_stream("alpaca", device)
    return moca.run_filter(learner, x, y.where(y > 0, torch.nan), 0.2, seeded())


def use_rerun(device):
    return moca.predict_moves(moca.RerunLSTM().to(device), torch.rand(2, 4, 4).to(device), 0.2, seeded())


def use_forecaster(device):
    model, given = moca.Forecaster().to(device), torch.rand(2, 4, 4).to(device)
    return model(given, seeded()), model.mean_forecast(given, seeded()), model.sample_forecast(given, 6, seeded())


def use_bayes_losses(device):
    x, y = torch.randn(2, 2, 4, 1).to(device)
    return moca.bayes_losses(x, y, 0.1), moca.bayes_losses(x, y, torch.eye(2, 4))


def use_head(device, name):
    head, episodes = replace(getattr(firth, name), n_epochs=2), sampler(10).sample(2, seeded()).to(device)
    fits = [firth.Fit(), firth.Fit(lam=1, l2=1, confidence=1, frequency=1, lr_factor=2)]
    return firth.accuracies(head, episodes, fits, seeded())


def use_converged(device, n_features):
    episodes = sampler(n_features).sample(2, seeded()).to(device)
    fitted = firth.fit_converged(episodes.support, episodes.support_labels, [0, 1])
    return fitted, firth.converged_accuracies(episodes, [0, 1]), firth.nearest_mean_accuracies(episodes)


def use_small_fits(device, lam):
    return firth.fit_small(torch.randn(2, 12, 1).to(device), torch.arange(2).repeat(2, 6).to(device), 2, lam)


def use_losses(device):
    logits, x, labels = torch.randn(6, 3).to(device), torch.randn(6, 2).to(device), torch.arange(6).to(device) % 3
    return firth.firth_loss(logits, labels, 0.5), firth.log_det_information(logits, x, x.new_ones(6))


def use_calibration(device):
    base = firth.base_statistics(list(torch.rand(4, 5, 6).to(device)))
    episodes = sampler(6).sample(2, seeded()).to(device)
    return base, firth.calibrated_accuracies(episodes, base, [0.1], 10, seeded())


def use_s2m2(device):
    model = firth.S2M2(10, 1, n_classes=3).to(device)
    images, labels = torch.rand(3, 3, 8, 8).to(device), torch.arange(3).to(device)
    loss = model.rotation_loss(images, labels) + model.mixup_loss(images, labels, seeded())
    loss.backward()
    return loss, gradients(model), model.eval()(images)


USES = [
    *((use_maml, kind, chunk_size) for kind in ("plain", "prototypes") for chunk_size in (1, 2)),
    *((use, kind) for use in (use_filter, use_online) for kind in LEARNERS),
    (use_hazard_on_the_cpu,),
    *((use_classify, rule) for rule in (0.2, "uniform", "everything", "oracle", "window_2")),
    (use_clustering,),
    (use_missing_label,),
    (use_rerun,),
    *((use_forecast, hazard) for hazard in (0.0, 0.2)),
    (use_forecaster,),
    (use_bayes_losses,),
    *((use_head, name) for name in ("LINEAR", "MLP", "COSINE")),
    *((use_converged, n_features) for n_features in (3, 10)),
    *((use_small_fits, lam) for lam in (0.5, "exact")),
    (use_losses,),
    (use_calibration,),
    (use_s2m2,),
]


def assert_same_as_on_the_cpu(like, use, *options):
    torch.manual_seed(0)
    expected = use(CPU, *options)
    with stand_in(like) as accelerator:
        torch.manual_seed(0)
        found = use(accelerator.device, *options)
        torch.testing.assert_close(found, expected, check_device=False, atol=1e-4, rtol=1e-4)


class TestOnTheStandIn:
    __test__ = OWN_PROCESS

    @pytest.mark.parametrize("use", USES, ids=lambda use: "-".join([use[0].__name__, *map(str, use[1:])]))
    def test_a_method_gives_the_cpus_results(self, use):
        with mock.patch.object(devices, "for_linear_algebra", wraps=devices.for_linear_algebra) as asked:
            assert_same_as_on_the_cpu("mps", *use)  # which refuses all that CUDA does, and more
        if asked.called:  # only then does the code take another way on CUDA
            assert_same_as_on_the_cpu("cuda", *use)

    def test_maml_batches_its_episodes_and_takes_bfloat16(self):
        with stand_in() as accelerator:
            model = maml.MAML(Network(Block(1, 3), Block(3, 4), nn.Flatten(), nn.Linear(16, 3)), 0.1)
            model, batch = model.to(accelerator.device), sampler(1, 8, 8).sample(3, seeded()).to(accelerator.device)
            assert chunks.fastest_size(model, batch) == 3
            rough, exact = (maml.MetaGradient(model, 1, bfloat16=on)(batch).query_loss for on in (True, False))
            assert torch.allclose(rough, exact, rtol=0.05) and not torch.equal(rough, exact)

    def test_calibration_draws_the_cpus_samples_though_it_fits_more_at_once(self, monkeypatch):
        monkeypatch.setitem(converged.CHUNK, "cpu", 1)
        monkeypatch.setattr(calibration, "converged_accuracies", lambda episodes, *_: episodes.support)
        assert_same_as_on_the_cpu("cuda", use_calibration)

    @pytest.mark.parametrize("kind", LEARNERS)
    def test_the_filters_step_never_waits_for_the_device(self, kind):
        with stand_in() as accelerator:
            learner, x, y = learner_and_stream(kind, accelerator.device)
            moca.run_filter(learner, x, y, 0.2, seeded()).losses().sum().backward()
            assert len(accelerator.synchronisations) == 1  # to look for missing labels, before the first step
            hazard = torch.tensor(0.2, device=accelerator.device, requires_grad=True)
            moca.run_filter(learner, x, y, hazard, seeded()).losses().sum().backward()
            assert len(accelerator.synchronisations) == 1 + 3  # and now also to check the hazard's two bounds

    def test_classify_never_waits_and_online_only_for_its_check_and_its_two_answers(self):
        with stand_in() as accelerator:
            use_classify(accelerator.device, 0.2)
            assert accelerator.synchronisations == []
            learner, x, y = learner_and_stream("pcoc", accelerator.device)
            moca.Online(learner, 0.2).update(x[0, 0], y[0, 0])
            assert len(accelerator.synchronisations) == 3

    def test_it_counts_each_kind_of_wait(self):
        with stand_in() as accelerator:
            x = torch.ones(2, device=accelerator.device)
            for count, wait in enumerate([x.cpu, x.tolist, x[0].item, x.nonzero, lambda: x[x > 0]], 1):
                wait()
                assert len(accelerator.synchronisations) == count

    def test_it_works_in_inference_mode_and_with_a_forked_generator(self):
        def use(device):
            with torch.inference_mode(), torch.random.fork_rng():
                return nn.Linear(3, 2).to(device)(torch.rand(4, 3).to(device))[0].cpu()

        assert_same_as_on_the_cpu("cuda", use)

    def test_training_can_be_copied_saved_and_resumed(self):
        def use(device):
            model, x, file = nn.Linear(3, 2).to(device), torch.randn(4, 3).to(device), io.BytesIO()
            for _ in range(2):
                model = copy.deepcopy(model)
                optimiser = torch.optim.Adam(model.parameters(), 0.1)
                if file.tell():
                    file.seek(0)
                    optimiser.load_state_dict(torch.load(file, map_location="cpu"))
                model(x).square().sum().backward()
                optimiser.step()
                torch.save(optimiser.state_dict(), file)
            return model.state_dict()

        assert_same_as_on_the_cpu("mps", use)

    @pytest.mark.parametrize(
        ("fault", "message"),
        [
            (lambda x: x + torch.ones(2), "same device"),
            (lambda x: torch.ones(3)[x.long()], "same device"),
            (lambda x: x.index_select(0, torch.tensor([0])), "same device"),
            (lambda x: torch.zeros(()).add_(x.sum()), "same device"),
            (lambda x: torch.stack([x.sum(), torch.tensor(1.0)]), "same device"),
            (lambda x: nn.Linear(2, 2)(x), "same device"),
            (lambda x: torch.rand(2, generator=seeded(), device=x.device), "generator"),
            (lambda x: x.numpy(), "numpy"),
            (lambda x: x.double(), "float64"),
            (lambda x: torch.linalg.qr(x[None]), "not implemented"),
        ],
    )
    def test_it_refuses_what_an_accelerator_refuses(self, fault, message):
        with stand_in("mps") as accelerator:
            x = torch.ones(2, device=accelerator.device)
            assert (x * torch.tensor(2.0))[torch.tensor([0])].tolist() == [2]  # a CPU scalar and index are allowed
            with pytest.raises((RuntimeError, TypeError), match=message):
                fault(x)

    @pytest.mark.parametrize(
        ("owner", "name", "fault", "use", "message"),
        [
            (moca.CNP, "prior", lambda self, n, generator: torch.zeros(n, 1, 128), (use_filter, "cnp"), "same device"),
            (
                moca.LSTMLearner,
                "prior",
                lambda self, n, generator: self.cell.bias_hh.new_empty(n, 1, 132).normal_(generator=generator),
                (use_forecast, 0.2),
                "generator",
            ),
            (filter, "condition", lambda belief, _: torch.tensor(belief.tolist()), (use_online, "pcoc"), "same device"),
            (devices, "for_linear_algebra", lambda device: device, (use_head, "LINEAR"), "not implemented"),
        ],
    )
    def test_it_catches_a_planted_fault_that_the_cpu_lets_pass(self, owner, name, fault, use, message, monkeypatch):
        monkeypatch.setattr(owner, name, fault)
        use[0](CPU, *use[1:])
        with pytest.raises((RuntimeError, TypeError), match=message):
            assert_same_as_on_the_cpu("mps", *use)


@pytest.mark.skipif(OWN_PROCESS, reason="this is that process")
@pytest.mark.skipif(not stand_in_device.SUPPORTED, reason=stand_in_device.WHY_NOT)
def test_on_the_stand_in_in_a_process_of_its_own():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{__file__}::TestOnTheStandIn"]
    environment = os.environ | {"FSLKIT_STAND_IN": "1", "PYTEST_ADDOPTS": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def pretend(monkeypatch, present):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: "cuda" in present)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: "mps" in present)


@pytest.mark.parametrize("present", [["cuda", "mps", "cpu"], ["mps", "cpu"], ["cpu"]], ids="-".join)
def test_auto_takes_cuda_then_mps_then_the_cpu(present, monkeypatch):
    pretend(monkeypatch, present)
    assert machine.choose_device().type == present[0]
    assert [machine.choose_device(name).type for name in present] == present


@pytest.mark.parametrize(("name", "reason"), [("cuda", "no CUDA device"), ("mps", "no MPS device"), ("tpu", "one of")])
def test_an_absent_device_is_refused_by_name(name, reason, monkeypatch):
    pretend(monkeypatch, [])
    with pytest.raises(machine.ParameterError, match=f"device='{name}' is not allowed.*{reason}"):
        machine.choose_device(name)
