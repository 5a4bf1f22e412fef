"""Settings, run folders, checkpoints, claims and the report. Nothing here knows an algorithm."""
