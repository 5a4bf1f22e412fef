"""Generated series whose switches are known, for benchmarks/stream.py and tools/learn_series_prior.py.

A series is a background that is no switch (noise, wander, growth, a season) and a few switches that stand out from it.
It is then recorded as real ones are: rounded, counted, interpolated, at uneven times, with outliers, in any unit.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import ndimage, signal

BACKGROUNDS = {
    "white": 0.14,
    "autoregression": 0.18,
    "walk": 0.13,
    "walk and noise": 0.11,
    "smooth": 0.14,
    "interpolated": 0.05,
    "sticky": 0.04,
    "jumpy": 0.04,
    "counts": 0.05,
    "plain": 0.12,
}
WANDERING = ("walk", "walk and noise", "smooth", "interpolated")
CHANGES = {"level": 0.4, "slope": 0.4, "level and slope": 0.12, "spread": 0.08}


class Generated(NamedTuple):
    y: np.ndarray  # (row,)
    x: np.ndarray  # (row, feature)
    times: np.ndarray  # (row,)
    period: int  # of the season that its dates would suggest, whether it has one or not; 0 for none
    switches: list[int]
    background: str


def series(n_rows: int, random: Generator) -> Generated:
    """One series without features."""
    background = _choose(BACKGROUNDS, random)
    switches = _switch_rows(n_rows, random)
    if background == "plain":
        return _plain(n_rows, switches, random)
    uneven = random.random() < 0.1
    times = np.cumsum(random.geometric(0.6, n_rows) if uneven else np.ones(n_rows)).astype(float)
    path, loudness = _tasks(times, switches, background, random)
    wander = _background(background, n_rows, random)
    y = path + loudness * wander

    period = int(random.choice([0, 4, 7, 12], p=[0.5, 0.05, 0.15, 0.3]))
    if period and random.random() < 0.65 and background not in ("interpolated", "sticky", "jumpy"):
        y = y + _log_uniform(0.3, 4, random) * _season(times, period, random)
    if background == "counts":
        y = random.poisson((_log_uniform(0.5, 6, random) + (y - y.min()) / 2) ** 2).astype(float)
    elif random.random() < 0.25:  # growth, in which every move is in proportion to the value
        y = np.exp(random.uniform(0.5, 2.5) * (y - y.min()) / np.ptp(y))
    if random.random() < 0.15:
        grain = y.std() * _log_uniform(0.02, 0.3, random)
        y = np.round(y / grain) * grain
    if random.random() < 0.2:
        y = _with_outliers(y, random)
    unit = _log_uniform(1e-3, 1e9, random)
    y = unit * (y + random.choice([0, 10, 1000]) * random.normal())
    return Generated(y, np.empty((n_rows, 0)), times, period, switches, background)


def table(n_rows: int, n_features: int, random: Generator) -> Generated:
    """A linear relation with white noise, whose level or coefficients switch."""
    switches = _switch_rows(n_rows, random)
    x = random.normal(size=(n_rows, n_features))
    flags = random.random(n_features) < 0.25
    x[:, flags] = x[:, flags] > 0.7
    strength = _log_uniform(1, 30, random) / np.sqrt(n_features)
    y = x @ (strength * random.normal(size=n_features)) + random.normal(size=n_rows)
    for row in switches:
        if random.random() < 0.5:
            y[row:] += random.choice([-1, 1]) * _log_uniform(1.5, 12, random)
        else:
            y[row:] += x[row:] @ (strength * random.normal(size=n_features))
    x = (x + 10 * random.normal(size=n_features)) * 10 ** random.uniform(-2, 4, n_features)
    return Generated(y, x, np.arange(n_rows, dtype=float), 0, switches, "table")


def _plain(n_rows: int, switches: list[int], random: Generator) -> Generated:
    """The textbook's case: sudden shifts of a level, seen in Gaussian noise or in small counts."""
    y = np.zeros(n_rows)
    for row in switches:
        y[row:] += random.choice([-1, 1]) * _log_uniform(1, 8, random)
    if random.random() < 0.2:
        y = random.poisson((random.uniform(0.25, 1.5) + (y - y.min()) / 2) ** 2).astype(float)
    else:
        y += random.normal(size=n_rows)
    return Generated(y, np.empty((n_rows, 0)), np.arange(n_rows, dtype=float), 0, switches, "plain")


def _switch_rows(n_rows: int, random: Generator) -> list[int]:
    n_switches = 0 if random.random() < 0.2 else 1 + random.poisson(0.4 + n_rows / 150)
    shortest = max(7, n_rows // 40)
    rows = np.sort(random.integers(shortest, n_rows - shortest, n_switches))
    return rows[np.diff(rows, prepend=0) >= shortest].tolist()


def _tasks(times: np.ndarray, switches: list[int], background: str, random: Generator) -> tuple[np.ndarray, np.ndarray]:
    """The path of level and slope, and the size of the background, each (row,)."""
    n_rows, rough = len(times), background in ("white", "autoregression", "counts")
    along = (times - times[0]) / np.ptp(times)
    slope = random.choice([-1, 1]) * _log_uniform(2, 60, random) if random.random() < 0.55 else 0.0
    path, loudness = slope * along, np.ones(n_rows)
    if slope and random.random() < 0.3:
        path += slope * random.uniform(-0.3, 0.5) * along**2  # a gentle bend is no switch
    edges = [0, *switches, n_rows - 1]
    for before, row, after in zip(edges, switches, edges[2:], strict=False):
        change, move = _choose(CHANGES, random), np.zeros(n_rows)
        if change == "spread" and background in ("white", "autoregression"):
            loudness[row:] *= random.uniform(2.5, 5) ** (-1 if loudness[row] > 1 else random.choice([-1, 1]))
            continue
        if "level" in change:
            least = 1.2 if background == "white" else 2.5
            move[row:] += random.choice([-1, 1]) * loudness[row] * _log_uniform(least, 12, random)
        if change != "level":
            shorter = min(along[row] - along[before], along[after] - along[row])
            turn = max(_log_uniform(4, 25, random) * loudness[row] / shorter**0.75, abs(slope) * random.uniform(0.6, 2))
            turn *= -np.sign(slope) if slope and random.random() < 0.75 else random.choice([-1, 1])
            move[row:] += turn * (along[row:] - along[row])
            slope += turn
        if random.random() < (0.2 if rough else 0.6):  # many switches take a few rows
            move = ndimage.gaussian_filter1d(move, random.uniform(0.5, 2), mode="nearest")
        path += move
    return path, loudness


def _background(name: str, n_rows: int, random: Generator) -> np.ndarray:
    """Noise (row,) whose standard deviation about its own straight line is 1."""
    if name == "counts":
        return np.zeros(n_rows)  # counting adds the noise
    shocks = random.standard_t(random.choice([3, 5, 30, 30]), n_rows)
    if random.random() < (0.2 if name == "white" else 0.5):  # calm and restless times
        shocks *= np.exp(
            random.uniform(0.2, 0.7 if name in ("white", "autoregression") else 1.2) * _swell(n_rows, random)
        )
    if name == "white":
        noise = shocks
    elif name == "autoregression":
        noise = _remember(shocks, random.uniform(0.2, 0.9))
        if random.random() < 0.4:
            noise = _remember(noise, random.uniform(0, 0.6))
    elif name == "walk":
        noise = _remember(_remember(shocks, random.uniform(-0.1, 0.5)), 1 - _log_uniform(0.1, 10, random) / n_rows)
    elif name == "walk and noise":
        noise = _standard(shocks.cumsum()) + _log_uniform(0.3, 3, random) * random.normal(size=n_rows)
    elif name == "smooth":
        noise = _remember(shocks, random.uniform(0.5, 0.95)).cumsum()
        noise = ndimage.gaussian_filter1d(noise, _log_uniform(0.2, 4, random), mode="nearest")
    elif name == "interpolated":
        known = np.arange(0, n_rows + 10, random.integers(3, 10))
        noise = np.interp(np.arange(n_rows), known, random.normal(size=len(known)).cumsum())
        recent = np.arange(n_rows) > random.uniform(0.3, 1.3) * n_rows  # later rows were measured one by one
        noise += recent * 0.3 * _remember(shocks, 0.6)
    elif name == "jumpy":  # still for most rows, as a stock or a queue is, and then a jump of any size
        moves = (random.random(n_rows) < random.uniform(0.1, 0.5)) | (np.arange(n_rows) % 20 == 0)
        sizes = random.normal(size=moves.sum()) * random.exponential(size=moves.sum())
        noise = _remember(sizes, random.uniform(0.6, 0.95))[moves.cumsum() - 1]
    else:
        moves = (random.random(n_rows) < random.uniform(0.15, 0.6)) | (np.arange(n_rows) % 30 == 0)
        latest = np.maximum.accumulate(moves * np.arange(n_rows))
        noise = _remember(shocks, random.uniform(0.7, 0.97))[latest]
    if name in WANDERING and random.random() < 0.75:  # a long, sweeping turn would be a switch to anyone who saw it
        noise = signal.detrend(noise)
        noise -= ndimage.gaussian_filter1d(noise, n_rows * random.uniform(0.03, 0.1))
    return _standard(noise)


def _season(times: np.ndarray, period: int, random: Generator) -> np.ndarray:
    angle = 2 * np.pi * np.arange(period) / period
    shape = np.sin(angle + random.uniform(0, 2 * np.pi)) + random.uniform(0, 1) * random.normal(size=period)
    size = np.exp(random.uniform(0, 0.3) * _swell(len(times), random))
    return size * ((shape - shape.mean()) / shape.std())[times.astype(int) % period]


def _with_outliers(y: np.ndarray, random: Generator) -> np.ndarray:
    y = y.copy()
    size = max(np.diff(y).std(), 0.1 * y.std())
    for row in random.integers(0, len(y), 1 + random.poisson(len(y) / 100)):
        y[row : row + random.choice([1, 1, 1, 2, 3])] += random.choice([-1, 1]) * size * _log_uniform(3, 15, random)
    return y


def _swell(n_rows: int, random: Generator) -> np.ndarray:
    """A slow curve (row,) of about unit size."""
    return np.interp(np.linspace(0, 5, n_rows), np.arange(6), random.normal(size=6))


def _remember(shocks: np.ndarray, share: float) -> np.ndarray:
    return signal.lfilter([1], [1, -share], shocks)


def _standard(noise: np.ndarray) -> np.ndarray:
    return (noise - noise.mean()) / max(signal.detrend(noise).std(), 1e-9)


def _log_uniform(low: float, high: float, random: Generator) -> float:
    return float(np.exp(random.uniform(np.log(low), np.log(high))))


def _choose(shares: dict[str, float], random: Generator) -> str:
    return str(random.choice(list(shares), p=list(shares.values())))
