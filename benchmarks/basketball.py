"""Predict basketball players' next move with MOCA, beside sliding windows and a constant velocity.

    python benchmarks/basketball.py FOLDER [--seeds 3] [--steps 300] [--clips 3]

FOLDER is data/nba/score of github.com/xupei0610/SocialVAE, whose clips are tracks from the NBA's SportVU cameras. Its
own training and test folders share games, so the clips are pooled, and a fifth of the games are kept for the test.

A sequence is one player in one clip, at 0.12 seconds a frame. The inputs are the position and the last two moves, and
the target is the next move, in feet. Every rule is trained for itself by `sequences.train`, on the same pieces.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import stats
from torch.nn.utils.rnn import pad_sequence

from fslkit import moca
from fslkit.apply import sequences
from fslkit.datasets import sources
from fslkit.runs.claims import estimate

FRAME_STEP = 12  # between the numbers of successive frames
LAST_MOVE = slice(2, 4)  # of the inputs
UNLIKELY = -1e6  # a log belief
TEST_BATCH = 200  # sequences


def players(clip):
    """A pair of inputs (frame, 6) and moves (frame, 2) for each player, without the frames next to a missing one."""
    rows = pd.read_csv(clip, sep=" ", names=["frame", "agent", "x", "y", "kind"]).query("kind == 'PLAYER'")
    for _, track in rows.groupby("agent"):
        position = track.groupby("frame")[["x", "y"]].first()
        position = position.reindex(range(position.index[0], position.index[-1] + 1, FRAME_STEP))
        move = position.diff()
        table = pd.concat([position, move, move.shift(), move.shift(-1)], axis=1).dropna().to_numpy()
        if len(table):
            yield torch.tensor(table[:, :6]), torch.tensor(table[:, 6:])


def load(folder, n_clips):
    """The training sequences, the test sequences, and the game of each of those."""
    clips = defaultdict(list)
    for clip in sorted(folder.rglob("*.txt"), key=lambda clip: sources.fingerprint(clip.name)):
        clips[clip.name.split("_")[2]].append(clip)
    games = sorted(clips, key=sources.fingerprint)
    pairs = {game: [pair for clip in clips[game][:n_clips] for pair in players(clip)] for game in games}
    test_games, training_games = np.split(games, [len(games) // 5])
    training, test = ([pair for game in part for pair in pairs[game]] for part in (training_games, test_games))
    return training, test, [game for game in test_games for _ in pairs[game]]


def window(n):
    """The options of a filter whose belief is fixed on the last n points. It drops its oldest hypothesis."""

    def step(log_belief, log_x, log_y, hazard):
        n_streams, n_seen = log_belief.shape
        run_lengths = torch.arange(n_seen + 1).to(log_belief)
        log_next = UNLIKELY * (1 + run_lengths) * (run_lengths != min(n_seen, n))
        return log_belief, log_belief, log_next.expand(n_streams, -1)

    return dict(step=step, n_hypotheses=max(2, n + 1))


RULES = {"MOCA": dict(n_hypotheses=20), "no adaptation": window(0)} | {f"window of {n}": window(n) for n in (5, 10, 50)}


@torch.no_grad()
def filtered(model, test, options):
    """The loss and the squared error of every test point, in order, as (point, 2)."""
    scores = []
    for start in range(0, len(test), TEST_BATCH):
        x, y = zip(*test[start : start + TEST_BATCH], strict=True)
        x, y = pad_sequence(x, batch_first=True), pad_sequence(y, batch_first=True, padding_value=np.nan)
        trace = moca.run_filter(model, x, y, model.hazard, torch.Generator(), **options)
        mean = (trace.log_prior.exp()[..., None] * trace.predictions[..., 0]).sum(2)
        scores.append(torch.stack([trace.losses(), (mean - y).square().sum(2)], 2)[~y.isnan().any(2)])
    return torch.cat(scores).numpy()


def constant_velocity(training, test, distribution):
    """The same for a repeat of the last move, with this distribution fitted to its errors on each axis."""
    fitted, errors = (torch.cat([y - x[:, LAST_MOVE] for x, y in part]).numpy() for part in (training, test))
    losses = [-distribution(*distribution.fit(fitted[:, k], floc=0)).logpdf(errors[:, k]) for k in range(2)]
    return np.stack([sum(losses), np.square(errors).sum(1)], 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--clips", type=int, default=3, help="of each game, at most")
    options = parser.parse_args()
    if not any(options.folder.rglob("*.txt")):
        parser.error(f"{options.folder} holds no clips")
    training, test, games = load(options.folder, options.clips)
    game_of_point = np.repeat(games, [len(y) for _, y in test])
    print(f"{len(training):,} training sequences; {len(game_of_point):,} test points in {len(set(games))} games")

    scores = {}  # (seed, point, 2)
    for rule, settings in RULES.items():
        models = [sequences.train(training, n_steps=options.steps, seed=s, **settings) for s in range(options.seeds)]
        scores[rule] = np.stack([filtered(model, test, settings) for model in models])
        if rule == "MOCA":
            print(f"The learned hazards are {', '.join(f'{model.hazard:.3f}' for model in models)}.")
    for name, distribution in (("Gaussian", stats.norm), ("Student's t", stats.t)):
        scores[f"constant velocity, {name}"] = constant_velocity(training, test, distribution)[None]

    def over_games(values):
        by_game = pd.Series(values).groupby(game_of_point)
        return estimate(by_game.mean(), by_game.size())

    rows = {}
    for rule, values in scores.items():
        losses, squared_errors = values.mean(0).T
        rows[rule] = {
            "loss, nats": "{:.3f} ({:.3f} to {:.3f})".format(*over_games(losses)),
            "minus MOCA's": "{:+.3f} ({:+.3f} to {:+.3f})".format(*over_games(losses - scores["MOCA"].mean(0)[:, 0])),
            "by seed": " ".join(f"{loss:.3f}" for loss in values[..., 0].mean(1)),
            "RMS error, feet": "{:.4f} ({:.4f} to {:.4f})".format(*np.sqrt(over_games(squared_errors))),
        }
    print(pd.DataFrame(rows).T.to_string(), "\nThe 95% intervals are over the test games.")


if __name__ == "__main__":
    main()
