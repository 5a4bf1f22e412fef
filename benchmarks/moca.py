"""Time a MOCA training step beside its literal form, and the online filter at two lengths.

    python benchmarks/moca.py [CASE ...] [--threads 1] [--bound]

The literal forms are the tests' own, in tests/literal.py. The literal LSTM takes up to a minute and several GB, so
each literal form runs once, and the kit's figure is the median of five. Every case has a fresh process, so that its
peak memory is its own. On one thread the times are CPU time, and else wall time. The last line is JSON.
"""

import argparse
import json
import multiprocessing
import resource
import runpy
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F

from fslkit import moca
from fslkit.datasets import balls, sinusoids, streams
from fslkit.runs import claims, machine, storage

LITERAL = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "literal.py"))
GENERATOR = torch.Generator().manual_seed(0)


def cnp(length, literal=False):
    model, stream = moca.CNP(), streams.join([(3 * torch.randn(length, 20), torch.randint(2, [length]))])
    if literal:
        return lambda: LITERAL["cnp_loss"](model, stream, 0.1, torch.randn(length, 64)).backward()
    return lambda: F.nll_loss(moca.classify(model, stream, 0.1, GENERATOR).log_probabilities, stream.y).backward()


def lstm(length, literal=False, form=moca.LSTMLearner):
    model, x = form(), balls.simulate(*balls.random_starts(8, GENERATOR), length).float()
    moves = LITERAL["lstm_moves"] if literal else moca.predict_moves
    return lambda: F.mse_loss(moves(model, x, 0.01, GENERATOR), balls.BOX * x.diff(dim=1)).backward()


def bounded(length, kind):
    """A step of training through `run_filter`, with 20 hypotheses."""
    if kind == "cnp":
        model, x, y = moca.CNP(), 3 * torch.randn(1, length, 20), torch.randint(2, (1, length))
    else:
        model, batch = moca.curve_learner(6), sinusoids.sample(8, length, 0.1, GENERATOR)
        x, y = batch.x, batch.y
    return lambda: moca.run_filter(model, x, y, 0.1, GENERATOR, n_hypotheses=20).losses().mean().backward()


def online(length):
    """ALPaCA with 8 features in float32, on a linear relation that changes every 100 steps."""

    def run():
        live = moca.Online(moca.ALPaCA(torch.nn.Identity(), 8), hazard=0.01)
        for _ in range(length // 100):
            x = torch.randn(100, 8)
            for x_t, y_t in zip(x, x @ torch.randn(8, 1) + 0.2 * torch.randn(100, 1), strict=True):
                mixture = live.predict(x_t)
                live.update(x_t, y_t)
            if not all(part.isfinite().all() for part in mixture):
                raise ArithmeticError("The online filter is no longer finite.")

    return run


@torch.no_grad()
def print_cost_of_the_bound(n_streams=100, length=400):
    """How much 20 hypotheses raise the shipped sinusoid model's loss, on the same streams."""
    weights = storage.shipped_weights("moca/sinusoid/alpaca")
    learner = moca.curve_learner(weights.about["n_features"])
    learner.load_state_dict(weights.state)
    for hazard in (0.1, 0.01):
        batch = sinusoids.sample(n_streams, length, hazard, GENERATOR)
        exact, bound = (
            moca.run_filter(learner, batch.x, batch.y, hazard, GENERATOR, n_hypotheses=n).losses().mean(1)
            for n in (None, 20)
        )
        rise = "{:.3f}% ({:.3f} to {:.3f})".format(*claims.estimate(100 * (bound - exact) / exact.mean()))
        print(f"At a hazard of {hazard}, the bound raises a loss of {exact.mean():.3f} by {rise}.")


CASES = {  # a name's builder, its arguments, and the number of timed runs
    "cnp": (cnp, [200], 5),
    "cnp_literal": (cnp, [200, True], 1),
    "cnp_2000": (cnp, [2000], 1),
    "cnp_bounded_2000": (bounded, [2000, "cnp"], 1),
    "alpaca_bounded_200": (bounded, [200, "alpaca"], 5),
    "alpaca_bounded_2000": (bounded, [2000, "alpaca"], 3),
    "lstm": (lstm, [100], 5),
    "lstm_literal": (lstm, [100, True], 1),
    "lstm_rerun": (lstm, [100, False, moca.RerunLSTM], 1),
    "online_10000": (online, [10_000], 1),
    "online_100000": (online, [100_000], 1),
}


def measure(name, threads):
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    machine.keep_freed_memory()
    build, arguments, n_runs = CASES[name]
    build(10, *arguments[1:])()  # warms torch up
    step, seconds = build(*arguments), []
    clock = time.process_time if threads == 1 else time.perf_counter
    for _ in range(n_runs):
        started = clock()
        step()
        seconds.append(clock() - started)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"seconds": statistics.median(seconds), "peak_gb": peak / 1e9}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--bound", action="store_true", help="time nothing, and show what the bound does to the loss")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default all")
    arguments, results = parser.parse_args(), {}
    threads = arguments.threads
    if arguments.bound:
        return print_cost_of_the_bound()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    for name in arguments.cases or CASES:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            results[name] = result = pool.apply(measure, (name, threads))
        print(f"{name:20} {result['seconds']:8.3f} s, peak {result['peak_gb']:.2f} GB", flush=True)
    seconds = {name: result["seconds"] for name, result in results.items()}
    timed_twins = [name for name in ("cnp", "lstm") if {name, f"{name}_literal"} <= seconds.keys()]
    speedup = {f"{name}_literal": round(seconds[f"{name}_literal"] / seconds[name], 1) for name in timed_twins}
    rate = round(100_000 / seconds["online_100000"]) if "online_100000" in seconds else None
    print(json.dumps({"speedup": speedup, "online_steps_per_second": rate, "threads": threads, "results": results}))


if __name__ == "__main__":
    main()
