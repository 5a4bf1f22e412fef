"""Time the kit's batched Firth fits beside one episode at a time, at 16 ways and 5 shots.

    python benchmarks/firth.py [--threads 1]

torch_loop  the linear head's SGD on 512 features, against torch.optim.SGD for each episode and λ
sklearn     the converged fit at λ = 1, against LogisticRegression on the same objective and to the same tolerance.
            To express Firth's penalty the peer takes each row once for each class, so it has 16 times the rows
plain       the converged fit at λ = 0, against LogisticRegression as a user runs it: on the 80 rows, with its defaults
dc_numpy    Distribution Calibration on 640 features with 750 samples a class, against NumPy and LogisticRegression

The features are synthetic. The peers are the tests' own, in tests/literal.py, and their answers are compared with the
kit's. Each figure is the median CPU time of three rounds, in which the two take turns.
The last line is JSON.
"""

import argparse
import json
import resource
import runpy
import statistics
import sys
import time
from pathlib import Path

import torch
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from fslkit import firth
from fslkit.datasets.episodes import Episodes, EpisodeSampler
from fslkit.datasets.images import Classes
from fslkit.firth import gradients, heads
from fslkit.runs import machine

LITERAL = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "literal.py"))
GENERATOR = torch.Generator().manual_seed(0)
FITS = [firth.Fit(lam) for lam in (0, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)]


def classes(n_classes, n_features):
    """Like pooled activations: none is negative, and they vary most along a few directions."""
    mixing = torch.randn(n_features, n_features) / torch.arange(1, n_features + 1).sqrt()[:, None] / 5
    hidden = 0.5 * torch.randn(n_classes, 1, n_features) + torch.randn(n_classes, 600, n_features)
    return Classes((hidden @ mixing).relu(), tuple(map(str, range(n_classes))), "synthetic")


def episodes(n_episodes, n_features=512):
    return EpisodeSampler(classes(20, n_features), 16, 5, 15).sample(n_episodes, GENERATOR)


def torch_loop():
    """Each case returns the kit's function and its number of fits, then the peer's. Both give one episode's answer."""
    batch, head = episodes(14), firth.LINEAR
    start, orders = heads.initial_weights(head, 14, 16, 512, GENERATOR), torch.rand(head.n_epochs, 80).argsort()

    def kit():
        layers = heads.fit(head, batch.support, batch.support_labels[0], start, orders, FITS, gradients.FIRTH)
        return heads.logits(head, layers, batch.query).argmax(3)[0, :, 5]

    def peer():
        model = LITERAL["torch_loop"](head, *batch.unbind()[0][:2], [start[0][0]], orders, FITS[5])
        return model(batch.query[0]).argmax(1)

    return kit, 14 * len(FITS), peer, 1


def sklearn():
    batch = episodes(48)

    def kit():
        weights, biases = firth.fit_converged(batch.support, batch.support_labels, [1.0], tol=1e-5)
        return (weights[:, 0] @ batch.query.mT + biases[:, 0]).argmax(1)[:4]

    def peer():  # scikit-learn divides its loss by the total weight, here 2n
        fits = ((LITERAL["scikit_learn"](x, y, 1.0, tol=1e-5 / 2), query) for x, y, query, _ in batch.unbind()[:4])
        return torch.stack([torch.from_numpy(model.predict(query)) for model, query in fits])

    return kit, 48, peer, 4


def plain():
    batch = episodes(48)

    def kit():  # to scikit-learn's default tolerance
        weights, biases = firth.fit_converged(batch.support, batch.support_labels, [0.0], tol=1e-4)
        return (weights[:, 0] @ batch.query.mT + biases[:, 0]).argmax(1)

    def peer():
        fits = ((LogisticRegression().fit(x.numpy(), y.numpy()), query) for x, y, query, _ in batch.unbind())
        return torch.stack([torch.from_numpy(model.predict(query.numpy())) for model, query in fits])

    return kit, 48, peer, 48


def dc_numpy():
    batch, base = episodes(1, 640), list(classes(64, 640).examples)
    statistics, moments = firth.base_statistics(base), LITERAL["moments"](base)

    def kit():
        return firth.calibrated_accuracies(batch, statistics, [0.0], 750, GENERATOR)[0, 0]

    return kit, 1, lambda: torch.tensor(LITERAL["dc_numpy"](batch.unbind()[0], *moments, 0.0, 750)), 1


def timed(function):
    started = time.process_time()
    return function(), time.process_time() - started


def growth():
    """Seconds and peak memory for the linear head on 40 episodes, and then on 400."""
    batch, found = episodes(400), {}
    for n in (40, 400):
        _, seconds = timed(
            lambda n=n: firth.accuracies(firth.LINEAR, Episodes(*(part[:n] for part in batch)), FITS, GENERATOR)
        )
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        found[n] = {"seconds": round(seconds, 2), "peak_gb": round(peak / 1e9, 2)}
        print(f"{n} episodes at 8 values of λ: {found[n]}", flush=True)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    threads = parser.parse_args().threads
    torch.set_num_threads(threads)
    threadpool_limits(threads)
    torch.manual_seed(0)
    machine.keep_freed_memory()
    scaling, speedup = growth(), {}
    for case in (torch_loop, sklearn, plain, dc_numpy):
        kit, n_kit, peer, n_peer = case()
        rounds = [(timed(kit), timed(peer)) for _ in range(3)]
        ours, theirs = ([each[side][1] / n for each in rounds] for side, n in enumerate([n_kit, n_peer]))
        ratios = sorted(slow / fast for fast, slow in zip(ours, theirs, strict=True))
        speedup[case.__name__], ((answer, _), (other, _)) = round(ratios[1], 1), rounds[0]
        same = (
            f"{(answer == other).float().mean():.1%} equal answers"
            if answer.ndim
            else f"{answer:.1f}% and {other:.1f}% right"
        )
        print(
            f"{case.__name__:10} kit {1000 * statistics.median(ours):.1f} ms, "
            f"peer {1000 * statistics.median(theirs):.1f} ms a fit: "
            f"{ratios[1]:.1f} times ({ratios[0]:.1f} to {ratios[2]:.1f}); {same}",
            flush=True,
        )
    print(json.dumps({"speedup": speedup, "threads": threads, "growth": scaling}))


if __name__ == "__main__":
    main()
