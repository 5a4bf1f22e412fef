"""Time the study's two second-order meta-updates and the paper's: the kit, learn2learn, and the study's vmap form.

    python benchmarks/maml.py [--rounds 5] [--threads 1] [--float32] [--only paper]

Each form lives in a process of its own, so that its peak memory is its own. The forms take turns, so that a change
in the machine's speed meets them all alike. A turn is a second of updates or more, since the first after a pause meets
a cold cache. All get the same episodes and allocator settings.
The paper's update is always in float32, and is also timed without a compiler, and with no options at all.

The last line is JSON. Its speedups `learn2learn` and `vmap` are the smaller median ratio of the study's two updates,
and `paper` is that of the paper's update over learn2learn.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import sys
import time
from collections import defaultdict
from functools import partial
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, vmap

from fslkit import maml
from fslkit.datasets.episodes import EpisodeSampler
from fslkit.datasets.images import Classes
from fslkit.runs import machine, notebooks

SECONDS_IN_A_TURN = 1.0
SETTINGS = {
    "5w5s": maml.preset(n_way=5, n_shot=5),
    "20w1s": maml.preset(n_way=20, n_shot=1),
    "paper": maml.preset("paper", n_way=5, n_shot=1),
}


def plain_network(recipe):
    """The study's network in stock layers, or the paper's. That one gets no biases or shifts, which spares it work."""
    is_studys, layers = recipe.network == "study", []
    for n_in, padding in [(1, 1), (64, 1), (64, 1), (64, 0 if is_studys else 1)]:
        norm = nn.BatchNorm2d(64, affine=is_studys, track_running_stats=False)
        layers += [nn.Conv2d(n_in, 64, 3, 2, padding, bias=is_studys), norm, nn.ReLU()]
    pooling = [] if is_studys else [nn.AvgPool2d(2)]
    return nn.Sequential(*layers, *pooling, nn.Flatten(), nn.Linear(64, recipe.n_way))


def kit(recipe, device, **speed):
    """The kit, with the inner loop that `maml_omniglot` shows."""
    variables = {"torch": torch, "F": F}
    for cell in notebooks.cells(notebooks.find("maml_omniglot")):
        if "method" in cell.tags:
            exec(cell.source, variables)
    model = maml.build_model(recipe).using(variables["query_loss"]).to(device)
    return model, maml.MetaGradient(model, recipe.inner_steps, **speed)


def learn2learn(recipe, device):
    from learn2learn.algorithms import MAML

    model = MAML(plain_network(recipe).to(device), lr=recipe.inner_lr)

    def backward(episodes):
        for episode in episodes.unbind():
            learner = model.clone()
            for _ in range(recipe.inner_steps):
                learner.adapt(F.cross_entropy(learner(episode.support), episode.support_labels))
            F.cross_entropy(learner(episode.query), episode.query_labels).backward()

    return model, backward


def plain_vmap(recipe, device):
    model = plain_network(recipe).to(device)

    def loss(weights, images, labels):
        return F.cross_entropy(functional_call(model, weights, images), labels)

    def query_loss(episode):
        weights = dict(model.named_parameters())
        for _ in range(recipe.inner_steps):
            gradients = grad(loss)(weights, episode.support, episode.support_labels)
            weights = {name: weights[name] - recipe.inner_lr * gradients[name] for name in weights}
        return loss(weights, episode.query, episode.query_labels)

    return model, lambda episodes: vmap(query_loss)(episodes).sum().backward()


def serve(build, recipe, device, threads, pipe):
    """Answer each request with the mean seconds of a turn's updates, and this process's peak memory in GB."""
    torch.set_num_threads(threads)
    machine.keep_freed_memory()
    generator = torch.Generator().manual_seed(0)
    noise = Classes(torch.rand(50, 20, 1, 28, 28, generator=generator), tuple(map(str, range(50))), "noise")
    sampler = EpisodeSampler(noise, recipe.n_way, recipe.n_shot, recipe.n_query)
    model, backward = build(recipe, device)
    optimiser = torch.optim.Adam(model.parameters())

    def update():
        episodes = sampler.sample(recipe.n_episodes, generator).to(device)
        started = time.perf_counter()
        optimiser.zero_grad()
        backward(episodes)
        optimiser.step()
        next(model.parameters()).sum().item()  # waits for a GPU
        return time.perf_counter() - started

    while pipe.recv():
        turn = []
        while sum(turn) < SECONDS_IN_A_TURN:
            turn.append(update())
        seconds = statistics.mean(turn)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        pipe.send((seconds, (torch.cuda.max_memory_allocated() if device.type == "cuda" else peak) / 1e9))


def race(forms, recipe, device, threads, rounds):
    """For each form: an update's seconds in the first turn and in each later one, and the peak memory."""
    context, pipes, answers = multiprocessing.get_context("spawn"), {}, {name: [] for name in forms}
    for name, build in forms.items():
        pipes[name], theirs = context.Pipe()
        context.Process(target=serve, args=(build, recipe, device, threads, theirs)).start()
        theirs.close()
    for _ in range(1 + rounds):
        for name, pipe in pipes.items():
            pipe.send(True)
            answers[name].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)
    return {
        name: {"first": rows[0][0], "seconds": [seconds for seconds, _ in rows[1:]], "peak_gb": rows[-1][1]}
        for name, rows in answers.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5, help="timed turns of each form, after one to warm up")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--float32", action="store_true", help="keep the kit in float32 on bfloat16 hardware too")
    parser.add_argument("--only", choices=SETTINGS, help="time just this update")
    options = parser.parse_args()
    device = machine.choose_device()
    bfloat16 = machine.has_bfloat16(device) and not options.float32
    peers = {"learn2learn": learn2learn, "vmap": plain_vmap}
    if not find_spec("learn2learn"):
        print("learn2learn is not installed, so it is left out. `make learn2learn` builds it.")
        del peers["learn2learn"]

    results, ratios = {}, defaultdict(list)
    for setting in [options.only] if options.only else SETTINGS:
        is_paper = setting == "paper"
        forms = {"kit": partial(kit, compiled=True, bfloat16=bfloat16 and not is_paper), **peers}
        if is_paper:
            forms |= {"kit, traced": partial(kit, traced=True), "kit, plain": kit}
        results[setting] = race(forms, SETTINGS[setting], device, options.threads, options.rounds)
        for name, result in results[setting].items():
            each = [a / b for a, b in zip(result["seconds"], results[setting]["kit"]["seconds"], strict=True)]
            if name == "learn2learn" and is_paper:
                ratios["paper"].append(statistics.median(each))
            elif name in peers and not is_paper:
                ratios[name].append(statistics.median(each))
            print(
                f"{setting:6} {name:12} {statistics.median(result['seconds']):6.3f} s an update, "
                f"{statistics.median(each):.2f} ({min(each):.2f} to {max(each):.2f}) times the kit's; "
                f"peak {result['peak_gb']:.2f} GB; first turn, with any compiling, {result['first']:.1f} s",
                flush=True,
            )
    speedup = {peer: round(min(values), 2) for peer, values in ratios.items()}
    about = {"device": device.type, "threads": options.threads, "bfloat16": bfloat16}
    print(json.dumps({"speedup": speedup, **about, "results": results}))


if __name__ == "__main__":
    main()
