"""Dates as numbers, counted in their own usual step, and the season that such a step suggests."""

from typing import NamedTuple

import numpy as np
import pandas as pd

SECONDS_IN = {"week": 604_800, "day": 86_400, "hour": 3_600, "minute": 60, "second": 1}
DAYS_IN_A_WEEK, WEEKS_IN_A_YEAR, MONTHS_IN_A_YEAR = 7, 52, 12
FIRST_GAPS = 20  # which set the step, so that later rows cannot change an earlier prediction
LONGEST_SEASON = 1_440  # the minutes of a day


class Clock(NamedTuple):
    times: np.ndarray  # (row,), in steps from the first row
    period: int  # the steps of the season that dates suggest, or 0 for none
    unit: str  # in which to speak of a rate, such as "month"
    step: float  # in those units


def clock_of_rows(n_rows: int) -> Clock:
    return Clock(np.arange(n_rows, dtype=float), 0, "row", 1.0)


def clock_of_stamps(stamps: pd.Series) -> Clock:
    """From dates or plain numbers, oldest first. A row without one takes that of the row before."""
    stamps = stamps.ffill().bfill()
    if stamps.nunique() < 2:
        return clock_of_rows(len(stamps))
    if not pd.api.types.is_datetime64_any_dtype(stamps):
        times, step = _in_steps(stamps.to_numpy(float))
        return Clock(times, 0, "unit of time", step)

    months = MONTHS_IN_A_YEAR * stamps.dt.year + stamps.dt.month
    if months.nunique() == stamps.nunique() and np.ptp(stamps.dt.day.to_numpy()) <= 5:  # so months count as equal
        times, step = _in_steps(months.to_numpy(float))
        if step >= MONTHS_IN_A_YEAR:
            return Clock(times, 0, "year", step / MONTHS_IN_A_YEAR)
        return Clock(times, _steps_in(MONTHS_IN_A_YEAR, step), "month", step)

    times, step = _in_steps((stamps - stamps.iloc[0]).dt.total_seconds().to_numpy())
    unit = next((name for name, seconds in SECONDS_IN.items() if step >= 0.95 * seconds), "second")
    days = step / SECONDS_IN["day"]
    period = {1.0: DAYS_IN_A_WEEK, 7.0: WEEKS_IN_A_YEAR}.get(days) or _steps_in(SECONDS_IN["day"], step)
    return Clock(times, period, unit, step / SECONDS_IN[unit])


def _in_steps(times: np.ndarray) -> tuple[np.ndarray, float]:
    gaps = np.diff(times)
    step = float(np.quantile(gaps[gaps > 0][:FIRST_GAPS], 0.5, method="lower"))
    return (times - times[0]) / step, step


def _steps_in(cycle: float, step: float) -> int:
    return int(cycle / step) if cycle % step == 0 and 2 <= cycle / step <= LONGEST_SEASON else 0
