"""Check the exact form's intervals against firthmodels on generated tables, and time it at its limits.

    python benchmarks/exact_form.py [agreement] [speed] [--tables 200]

agreement  two classes, 12 to 100 rows and 1 to 5 columns, with weak, strong or all but noiseless effects
speed      CPU seconds of a fit and of a summary, on one thread, with random columns and labels that depend on them
"""

import argparse
import time
import warnings

import numpy as np
import pandas as pd
from firthmodels import FirthLogisticRegression
from threadpoolctl import threadpool_limits

from fslkit import FirthClassifier
from fslkit.apply.firth.separation import separation

TOLERANCE = 1e-3
FITS = [(1000, 20, 5), (700, 67, 30), (2500, 67, 30), (500_000, 9, 11)]  # rows, columns, classes
SUMMARIES = [(239, 6, 2), (1000, 30, 2), (1000, 24, 5)]


def generated(seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(random.choice([12, 20, 40, 100]), random.integers(1, 6)))
    if seed % 2:
        x[:, 0] = np.arange(len(x)) % 3 == 0
    logits = x @ random.normal(size=x.shape[1]) * random.choice([1, 3, 100])
    return x, (logits + random.logistic(size=len(x)) > 0).astype(int)


def compared(x, y):
    """Whether any entry of the table differs in each way. What firthmodels leaves empty is not compared."""
    ours = FirthClassifier("exact").fit(x, y).summary().to_numpy()
    peer = FirthLogisticRegression(gtol=1e-6, xtol=1e-6, max_iter=500).fit(x, y).lrt()
    try:
        bounds = peer.conf_int(method="pl", max_iter=500, tol=1e-7)
    except np.linalg.LinAlgError:
        bounds = np.full((len(ours), 2), np.nan)
    theirs = np.c_[np.r_[peer.coef_, peer.intercept_], bounds, peer.lrt_pvalues_]
    coef, low, high, p = (ours - theirs).T
    return {
        "separation": separation(x, y),
        "tables": 1,
        "all agree": not (np.abs(ours - theirs) > TOLERANCE).any(),
        "an estimate differs": (np.abs(coef) > TOLERANCE).any(),
        "wider, or larger p": (np.r_[-low, high, p] > TOLERANCE).any(),
        "narrower, or smaller p": (np.r_[-low, high, p] < -TOLERANCE).any(),
        "a gap in ours": np.isnan(ours).any(),
        "a gap in theirs": np.isnan(theirs).any(),
    }


def agreement(n_tables):
    with warnings.catch_warnings(action="ignore"):  # the gaps are counted
        rows = [compared(x, y) for x, y in map(generated, range(n_tables)) if len(set(y)) == 2]
    print(pd.DataFrame(rows).groupby("separation").sum().to_markdown(), flush=True)


def timed_fit(n_rows, n_columns, n_classes):
    random = np.random.default_rng(0)
    x = random.normal(size=(n_rows, n_columns))
    logits = x @ random.normal(size=(n_columns, n_classes)) / np.sqrt(n_columns)
    y = (2 * logits + random.gumbel(size=logits.shape)).argmax(1)
    started = time.process_time()
    return FirthClassifier("exact").fit(x, y), started


def speed():
    for shape in FITS:
        model, started = timed_fit(*shape)
        print(f"fit of {shape}: {time.process_time() - started:.2f} s, {model.n_iter_} iterations", flush=True)
    for shape in SUMMARIES:
        model, started = timed_fit(*shape)
        model.summary()
        print(f"fit and summary of {shape}: {time.process_time() - started:.2f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["agreement", "speed"])
    parser.add_argument("--tables", type=int, default=200)
    options = parser.parse_args()
    threadpool_limits(1)
    if "agreement" in options.parts:
        agreement(options.tables)
    if "speed" in options.parts:
        speed()


if __name__ == "__main__":
    main()
