"""MOCA: meta-learning on streams whose task switches are hidden (Harrison, Sharma, Finn and Pavone, 2020)."""

from fslkit.moca.alpaca import ALPaCA
from fslkit.moca.cnp import CNP, classify
from fslkit.moca.filter import Learner, Predictive, Trace, filter_step, run_filter
from fslkit.moca.forecaster import Forecaster
from fslkit.moca.known_classes import KnownClasses
from fslkit.moca.lstm import LSTMLearner, forecast, predict_moves
from fslkit.moca.online import Mixture, Online
from fslkit.moca.pcoc import PCOC
from fslkit.moca.predictive import predictive_bands
from fslkit.moca.rerun_lstm import RerunLSTM
from fslkit.moca.simple_forecasts import simple_forecasts
from fslkit.moca.sinusoid import bayes_losses, curve_encoder, curve_learner

__all__ = [
    "CNP",
    "PCOC",
    "ALPaCA",
    "Forecaster",
    "KnownClasses",
    "LSTMLearner",
    "Learner",
    "Mixture",
    "Online",
    "Predictive",
    "RerunLSTM",
    "Trace",
    "bayes_losses",
    "classify",
    "curve_encoder",
    "curve_learner",
    "filter_step",
    "forecast",
    "predict_moves",
    "predictive_bands",
    "run_filter",
    "simple_forecasts",
]
