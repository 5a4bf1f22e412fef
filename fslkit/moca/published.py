"""The figures of Swapnil Ahlawat's study. docs/moca.md says how far each can be trusted."""

STREAM_ACCURACY = {
    "hazard_0.01": 79.56,
    "hazard_0.05": 80.17,
    "hazard_0.1": 82.43,
    "hazard_0.25": 83.04,
    "hazard_0.5": 79.57,
    "uniform": 67.65,
    "everything": 55.56,
    "oracle": 93.71,  # scored on the training stream
}
FORECAST_ERROR = {"moca": 0.067, "baseline": 0.082}
