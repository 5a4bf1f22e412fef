"""Score the model of `fslkit stream` on series whose switches are known, beside "no change" and ruptures.

    python benchmarks/stream.py FOLDER  # real series: NAME.csv with `value` and perhaps `date`, and annotations.json
    python benchmarks/stream.py         # generated series that had no part in learning the prior

covering, F1  as in van den Burg and Williams (2020), against the switches that each annotator marked
error         the mean absolute one-step error, over that of repeating the last value: the geometric mean over series,
              and the median
inside        the share of values inside the 95% interval
ms            CPU time for a row

The manual's real series are bank, businv, children_per_woman, construction, gdp_argentina, gdp_iran, global_co2,
jfk_passengers, ozone, seatbelts, unemployment_nl and well_log, of the Turing Change Point Dataset.

Ruptures sees standardised values. Each of its methods gets the penalty that does best on other generated series, and
then, as an upper bound, the one that does best on the very series scored. Intervals are 95%, over series.
"""

import argparse
import contextlib
import functools
import io
import json
import sys
import time
from pathlib import Path

import generated_series
import numpy as np
import pandas as pd
import ruptures
import torch
from scipy import stats

from fslkit.apply.stream.clock import clock_of_rows, clock_of_stamps
from fslkit.apply.stream.columns import without_missing_codes
from fslkit.apply.stream.regression import regress
from fslkit.apply.stream.rows import N_WARM_UP, Series
from fslkit.runs.claims import estimate

HAZARD, MARGIN = 0.01, 5
LENGTHS = (60, 120, 250, 400)
PENALTIES = (0.125, 0.25, 0.5, 1, 2, 4, 8, 16, 32)  # times the logarithm of the length
PEERS = {
    "binary segmentation, levels": lambda y: ruptures.Binseg("l2", jump=1).fit(y),
    "binary segmentation, lines": lambda y: ruptures.Binseg("linear", min_size=3, jump=1).fit(with_time(y)),
    "PELT, lines": lambda y: ruptures.Pelt("linear", min_size=3, jump=1 + len(y) // 150).fit(with_time(y)),
    "PELT, RBF kernel": lambda y: ruptures.KernelCPD("rbf").fit(y),
}


def covering(marked, found, n_rows):
    """The overlap of each marked segment with its best found one, weighted by length, averaged over the lists."""
    theirs = np.array([0, *found, n_rows])
    scores = []
    for switches in marked:
        edges = np.unique([0, *switches, n_rows])
        starts, ends = edges[:-1, None], edges[1:, None]
        both = (np.minimum(ends, theirs[1:]) - np.maximum(starts, theirs[:-1])).clip(0)
        either = (ends - starts) + np.diff(theirs) - both
        scores.append(np.diff(edges) @ (both / either).max(1) / n_rows)
    return np.mean(scores)


def f1(marked, found):
    """Row 0 counts in every list. Precision is against all the lists together, and recall is their mean."""
    found, marked = {0, *found}, [{0, *switches} for switches in marked]
    precision = n_matched(set.union(*marked), found) / len(found)
    recall = np.mean([n_matched(switches, found) / len(switches) for switches in marked])
    return 2 * precision * recall / (precision + recall)


def n_matched(marked, found):
    """Each marked row takes the nearest found one that is within MARGIN and still free."""
    free = set(found)
    for row in sorted(marked):
        near = [(abs(row - other), other) for other in free if abs(row - other) <= MARGIN]
        free -= {min(near)[1]} if near else set()
    return len(found) - len(free)


def real_cases(folder):
    """Each series, with a list of switches for each annotator."""
    cases = {}
    for name, marked in json.loads((folder / "annotations.json").read_text()).items():
        table = pd.read_csv(folder / f"{name}.csv", dtype={"date": str})
        clock = clock_of_rows(len(table))
        if "date" in table:
            clock = clock_of_stamps(pd.Series(np.array(table.date.tolist(), "datetime64[s]")))
        series = Series(table.value.to_numpy(float), np.empty((len(table), 0)), clock.times, clock.period)
        cases[name] = series, list(marked.values()) if isinstance(marked, dict) else marked
    return cases


def generated_cases(n_series, seed):
    random = np.random.default_rng(seed)
    drawn = [generated_series.series(LENGTHS[index % len(LENGTHS)], random) for index in range(n_series)]
    return {index: (Series(*each[:4]), [each.switches]) for index, each in enumerate(drawn)}


def scores(marked, found, n_rows, started):
    milliseconds = 1e3 * (time.process_time() - started) / n_rows
    return {"covering": covering(marked, found, n_rows), "F1": f1(marked, found), "ms": milliseconds}


def score_moca(series, marked, **prior):
    started = time.process_time()
    y = pd.Series(series.y)
    as_read, _ = without_missing_codes(y.to_frame("y"))
    with contextlib.redirect_stdout(io.StringIO()):  # no progress bar
        result, switches = regress(series._replace(y=as_read.y.to_numpy()), HAZARD, **prior)
    found = scores(marked, switches, len(result), started)
    error, naive = ((y - guess)[N_WARM_UP:].abs().mean() for guess in (result.prediction, y.shift()))
    return found | {"error": error / naive, "inside": y.between(result.low, result.high)[N_WARM_UP:].mean()}


def score_no_change(series, marked):
    """Its prediction is the last value."""
    return scores(marked, [], len(series.y), time.process_time()) | {"error": 1.0}


def score_peer(fit, cases):
    """A table of scores for each penalty."""
    rows = {penalty: [] for penalty in PENALTIES}
    for series, marked in cases.values():
        started, y = time.process_time(), series.y
        model = fit((y - y.mean()) / y.std())
        if not isinstance(model, ruptures.KernelCPD):
            model.cost.error = functools.cache(model.cost.error)
        milliseconds = None  # those of the first penalty, whose costs the others reuse
        for penalty in PENALTIES:
            found = scores(marked, model.predict(pen=penalty * np.log(len(y)))[:-1], len(y), started)
            milliseconds = milliseconds or found["ms"]
            rows[penalty].append(found | {"ms": milliseconds})
    return {penalty: pd.DataFrame(each) for penalty, each in rows.items()}


def with_time(y):
    return np.column_stack([y, np.ones(len(y)), np.linspace(-1, 1, len(y))])


def best_penalty(tables):
    return max(tables, key=lambda penalty: (tables[penalty].covering + tables[penalty].F1).mean())


def median_with_interval(values):
    """The interval runs between two of the sorted values, and holds the true median with a chance of at least 95%."""
    return values.median(), *stats.quantile_test(values).confidence_interval()


def show(name, table):
    line = f"{name:<58}"
    for column in table:
        interval = np.exp(estimate(np.log(table.error))) if column == "error" else estimate(table[column])
        if column == "ms":
            line += f"  ms {interval[0]:.2f}"
        else:
            line += "  {} {:.3f} ({:.3f} to {:.3f})".format(column, *interval)
        if column == "error":
            line += "  median error {:.3f} ({:.3f} to {:.3f})".format(*median_with_interval(table.error))
    print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--n-series", type=int, default=100, help="how many to generate")
    parser.add_argument("--by-hand", action="store_true", help="also score the prior that learning started from")
    parser.add_argument("--no-peers", action="store_true", help="leave ruptures out")
    options = parser.parse_args()
    torch.set_num_threads(1)
    cases = real_cases(options.folder) if options.folder else generated_cases(options.n_series, seed=2)

    show("no change", pd.DataFrame(score_no_change(*case) for case in cases.values()))
    learned = pd.DataFrame([score_moca(*case) for case in cases.values()], index=list(cases))
    show("fslkit stream", learned)
    if options.by_hand:
        sys.path.append(str(Path(__file__).parents[1] / "tools"))
        from learn_series_prior import BY_HAND

        by_hand = pd.DataFrame([score_moca(*case, flexible=BY_HAND) for case in cases.values()], index=list(cases))
        show("fslkit stream, before learning its prior", by_hand[["error", "inside"]])
        show("after learning, over before", (learned.error / by_hand.error).to_frame())
    for name, fit in {} if options.no_peers else PEERS.items():
        tables, chosen = score_peer(fit, cases), best_penalty(score_peer(fit, generated_cases(60, seed=1)))
        show(f"ruptures {name}, penalty {chosen}", tables[chosen])
        show(f"  at its best here, penalty {best_penalty(tables)}", tables[best_penalty(tables)])
    if options.folder:
        print(learned.round(3).to_string())


if __name__ == "__main__":
    main()
