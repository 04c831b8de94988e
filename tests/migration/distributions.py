"""Compares the draws of two libraries whose pixels differ by their rounding."""

import numpy as np


def assert_alike(ours, theirs, slack):
    """Kolmogorov and Smirnov's test at the level of 0.01%, with values up to `slack` apart as one.

    Many draws give one picture, where rounding alone would otherwise part the two distributions.
    """
    ours, theirs = np.sort(ours), np.sort(theirs)
    bound = 2.23 * np.sqrt(1 / len(ours) + 1 / len(theirs))
    for first, second in ((ours, theirs), (theirs, ours)):
        below = first.searchsorted(first, "right") / len(first)
        assert (below - second.searchsorted(first + slack, "right") / len(second)).max() < bound
