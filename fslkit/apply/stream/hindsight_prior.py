"""The numbers of the `_trend.Prior` that segments a series. They are set by hand, and were chosen on generated series.

Its tasks do not wander, since a wandering task explains away a gradual turn. The kinds are a level, an autoregression
about a line, and a line. The line fills the last three places, so that there are as many as in the prior that predicts.
"""

HINDSIGHT = {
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
    "hazard_factor": 1.0,
}
