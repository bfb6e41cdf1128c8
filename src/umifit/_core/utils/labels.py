"""Matching a label that a user gives with the labels of a categorical column."""

from collections.abc import Sequence


def find_label_indices(labels: Sequence[object], label: object) -> list[int]:
    """Return the indices of the `labels` equal to `label`, or else of those with the same text, such as 1 and "1"."""
    equal_indices = [index for index, candidate in enumerate(labels) if candidate == label]
    return equal_indices or [index for index, candidate in enumerate(labels) if str(candidate) == str(label)]
