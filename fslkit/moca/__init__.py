"""MOCA: meta-learning on streams whose task switches are hidden (Harrison, Sharma, Finn and Pavone, 2020)."""

from fslkit.moca.cnp import CNP, classify
from fslkit.moca.filter import Guess, Learner, Trace, run_filter
from fslkit.moca.lstm import LSTMLearner, forecast, predict_moves

__all__ = ["CNP", "Guess", "LSTMLearner", "Learner", "Trace", "classify", "forecast", "predict_moves", "run_filter"]
