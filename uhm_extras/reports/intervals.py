"""Statistics for a handful of seeds, as rliable defines them (Agarwal et al., 2021).

A stratum holds one task's scores, one for each seed. The bootstrap resamples each by itself.
"""

from collections.abc import Callable

import numpy as np
from scipy import stats

Strata = list[list[float]]


def mean(*strata: np.ndarray, axis: int = -1) -> np.ndarray:
    return np.mean([stratum.mean(axis) for stratum in strata], 0)


def interquartile_mean(*strata: np.ndarray, axis: int = -1) -> np.ndarray:
    return stats.trim_mean(np.concatenate(strata, axis), 0.25, axis)


def chance_of_beating(*strata: np.ndarray, axis: int = -1) -> np.ndarray:
    """In %, for a random task and one run of each. Give one method's strata, then its rival's."""
    half = len(strata) // 2
    gaps = [
        np.moveaxis(ours, axis, -1)[..., None] - np.moveaxis(theirs, axis, -1)[..., None, :]
        for ours, theirs in zip(strata[:half], strata[half:], strict=True)
    ]
    return 100 * np.mean([np.heaviside(gap, 0.5).mean((-2, -1)) for gap in gaps], 0)


def with_interval(statistic: Callable, strata: Strata, digits: int = 1) -> str:
    """The statistic, with its 95% percentile interval if each stratum has two seeds."""
    text = f"{statistic(*map(np.array, strata)):.{digits}f}"
    if min(map(len, strata)) < 2:
        return text
    low, high = stats.bootstrap(strata, statistic, method="percentile", rng=0).confidence_interval
    return f"{text} [{low:.{digits}f}, {high:.{digits}f}]"
