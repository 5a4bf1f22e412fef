"""The numbers of the two `trend.Prior`s that are set by hand. They were chosen on generated series."""

# Segments a series as a reader of its plot would. Its tasks do not wander, since a wandering task explains away a
# gradual turn, and a change that is small beside the whole series counts as noise.
# The kinds are a level, an autoregression about a line, and a line. The line is repeated, since every prior has five.
LINES = {
    "weight": [3.0, 3.0, 1.0, 1.0, 1.0],
    "white": [1.0, 0.4, 1.0, 1.0, 1.0],
    "deviation": [1e-3, 1.0, 1e-3, 1e-3, 1e-3],
    "deviation_rows": [2.0] * 5,
    "level_wander": [1e-9] * 5,
    "slope_wander": [1e-12] * 5,
    "slope_rows": [1e9] * 5,
    "slope_by_step": [1e-3, 0.5, 0.5, 0.5, 0.5],
    "slope_by_spread": [1e-4, 0.02, 0.02, 0.02, 0.02],
    "most_rows": [300.0] * 5,
    "noise_rows": [3.0] * 5,
    "noise_by_error": [0.5] * 5,
    "noise_by_jitter": [0.8] * 5,
    "noise_by_spread": [0.25] * 5,
    "jump_by_error": 2.0,
    "jump_by_spread": 0.3,
    "same_kind": 2.0,
    "wild_share": 0.01,
    "wild_again": 0.4,
    "hazard_rows": 1e30,
}

# The textbook's series, whose noise is Gaussian, steady and without memory. It learns how often the series switches.
# The kinds are a level, a random walk, a line, a random walk with a drift, and a level with less noise than the recent
# errors suggest, since frequent jumps inflate those.
PLAIN = LINES | {
    "weight": [1.0, 2.0, 1.0, 1.0, 1.0],
    "white": [1.0, 1e-3, 1.0, 1e-3, 1.0],
    "deviation": [1e-3] * 5,
    "level_wander": [1e-9, 1.0, 1e-9, 1.0, 1e-9],
    "slope_by_step": [1e-3, 1e-3, 0.5, 0.5, 1e-3],
    "slope_by_spread": [1e-4, 1e-4, 0.02, 1e-4, 1e-4],
    "noise_by_error": [0.9, 0.9, 0.9, 0.9, 0.3],
    "noise_by_jitter": [1e-9] * 5,
    "noise_by_spread": [1e-9] * 5,
    "jump_by_spread": 1.0,
    "same_kind": 10.0,
    "wild_share": 0.002,
    "wild_again": 0.1,
    "hazard_rows": 20.0,
}
