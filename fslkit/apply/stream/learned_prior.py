"""The numbers of the flexible `trend.Prior`. `python tools/learn_series_prior.py` writes this file."""

FLEXIBLE = {
    "weight": [1.47, 0.563, 0.938, 0.851, 0.678],
    "white": [0.987, 0.0776, 0.88, 0.0107, 0.00793],
    "deviation": [0.011, 2.11, 0.17, 0.0368, 0.0111],
    "deviation_rows": [2.88, 8.68, 6.77, 4.68, 8.94],
    "level_wander": [5.91e-06, 0.00279, 0.000119, 1.24, 0.0298],
    "slope_wander": [2.41e-10, 3.15e-06, 6.35e-08, 0.000214, 2.26],
    "slope_rows": [6170.0, 11800.0, 152000.0, 966.0, 86.8],
    "slope_by_step": [0.000778, 0.365, 0.267, 0.18, 1.87],
    "slope_by_spread": [8.62e-05, 0.08, 0.0258, 0.037, 0.0125],
    "most_rows": [90.6, 73.0, 176.0, 5.19, 13.7],
    "noise_rows": [3.0, 3.0, 3.0, 3.0, 3.0],
    "noise_by_error": [0.794, 0.563, 0.864, 0.892, 0.443],
    "noise_by_jitter": [1e-09, 1e-09, 1e-09, 1e-09, 1e-09],
    "noise_by_spread": [1e-09, 1e-09, 1e-09, 1e-09, 1e-09],
    "jump_by_error": 2.0,
    "jump_by_spread": 1.0,
    "same_kind": 2.4,
    "wild_share": 0.002,
    "wild_again": 0.1,
    "hazard_rows": 1e30,
}
