"""MOCA: meta-learning on streams whose task switches are hidden (Harrison, Sharma, Finn and Pavone, 2020)."""

from fslkit.moca.alpaca import ALPaCA
from fslkit.moca.cnp import CNP, classify
from fslkit.moca.filter import Guess, Learner, Trace, run_filter
from fslkit.moca.lstm import LSTMLearner, forecast, predict_moves
from fslkit.moca.online import Mixture, Online
from fslkit.moca.pcoc import PCOC

__all__ = [
    "CNP",
    "PCOC",
    "ALPaCA",
    "Guess",
    "LSTMLearner",
    "Learner",
    "Mixture",
    "Online",
    "Trace",
    "classify",
    "forecast",
    "predict_moves",
    "run_filter",
]
