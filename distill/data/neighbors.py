"""An exact fixed-radius neighbor search that is fast when most rows have no neighbor."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from clip_distill.data.dataset import Indices, Mask

_FILTER_DIM = 20
_RADIUS_MARGIN = 1.02  # covers float32 rounding
# A product of this shape is below BLAS's threshold for threading, and a stack of them fits in the L2 cache.
_STACK_SIZE, _ROW_COUNT, _COLUMN_COUNT = 12, 64, 128


def find_neighbor_pairs(features: NDArray[np.float32], radius: float, neighbor_count: int) -> Indices:
    """Return the unique pairs (pair_count, 2) of each row with its `neighbor_count` nearest rows within `radius`."""
    indices = np.flatnonzero(_find_possible_neighbors(features, _RADIUS_MARGIN * radius))
    _, neighbors = KDTree(features).query(features[indices], neighbor_count, distance_upper_bound=radius, workers=-1)
    rows, columns = np.nonzero((neighbors < len(features)) & (neighbors != indices[:, None]))
    return np.unique(np.sort(np.stack([indices[rows], neighbors[rows, columns]], 1)), axis=0)


def _find_possible_neighbors(features: NDArray[np.float32], radius: float) -> Mask:
    """Mask a superset of the rows that have another row within `radius`.

    A k-d tree visits most of its leaves for a row that has none. The distance along the principal axes is a lower
    bound, which a matrix product computes much faster. Rows that are far apart on the first axis are not compared.
    """
    centered = features - features.mean(0)
    points = centered @ np.linalg.eigh(centered.T @ centered)[1][:, -_FILTER_DIM:]
    order = np.argsort(points[:, -1])
    points, positions = points[order], points[order, -1]
    squared_norms, ones = np.square(points).sum(1, keepdims=True), np.ones_like(points[:, :1])
    # left[i] @ right[j] is the squared distance of rows i and j.
    left, right = np.hstack([-2 * points, squared_norms, ones]), np.hstack([points, ones, squared_norms])
    starts = range(0, len(points), _COLUMN_COUNT)
    column_blocks = {start: right[start : start + _COLUMN_COUNT].T.copy() for start in starts}
    mask = np.zeros(len(points), bool)

    def compare_block(top: int) -> None:
        rows = np.arange(top, top + _STACK_SIZE * _ROW_COUNT).clip(max=len(points) - 1)
        stack = left[rows].reshape(_STACK_SIZE, _ROW_COUNT, -1)
        for start in range(top, np.searchsorted(positions, positions[rows[-1]] + radius, "right"), _COLUMN_COUNT):
            distances = (stack @ column_blocks[start]).reshape(len(rows), -1)
            if distances.min() < radius**2:
                columns = np.arange(start, start + distances.shape[1])
                is_close = (distances < radius**2) & (rows[:, None] != columns)
                mask[order[rows[is_close.any(1)]]] = mask[order[columns[is_close.any(0)]]] = True

    with ThreadPoolExecutor(os.process_cpu_count()) as executor:
        list(executor.map(compare_block, range(0, len(points), _STACK_SIZE * _ROW_COUNT)))
    return mask
