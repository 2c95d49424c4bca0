"""Cluster resized and recompressed copies of an image, and keep images that differ in color or detail apart."""

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import block_diag
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from clip_distill.data.dataset import Indices
from clip_distill.data.hashing import THUMBNAIL_SIZE, Thumbnails
from clip_distill.data.neighbors import find_neighbor_pairs

_MAX_HAMMING_DISTANCE = 4
"""Perceptual hashes match if they differ in at most this many bits."""
# The differences, in 8-bit levels, that remain after resizing to a quarter and saving at JPEG quality 30.
_MAX_ABSOLUTE_ERROR = 14
_MAX_RMS_ERROR = 3.2
_MAX_SHIFT = 0.25
"""In luma cells. Downscaled JPEG decoding rounds the size up, which shifts edges by up to this much."""
_NEIGHBOR_COUNT = 12
_SEARCH_RADIUS = 8
_BLOCK_SIZE = 8192

Edges = tuple[Indices, Indices]


def find_duplicate_clusters(image_hashes: NDArray[np.void], thumbnails: Thumbnails | None = None) -> Indices:
    """Return a cluster ID for each image, shape (image_count,). Near-duplicates and each `--group` share a cluster.

    An image without a thumbnail joins every image that its perceptual hash matches. That is conservative, since the
    hash sees neither color nor detail.
    """
    hash_clusters = find_perceptual_hash_clusters(image_hashes)
    available_mask = np.zeros(len(image_hashes), bool) if thumbnails is None else thumbnails.any(1)
    unconfirmed = np.flatnonzero(np.isin(hash_clusters, hash_clusters[~available_mask]))
    grouped = np.flatnonzero(image_hashes["group"])
    edges = [_link_equal(unconfirmed, hash_clusters[unconfirmed]), _link_equal(grouped, image_hashes["group"][grouped])]
    if thumbnails is not None and available_mask.any():
        edges.append(_link_equal(np.flatnonzero(available_mask), _cluster_thumbnails(thumbnails[available_mask])))
    return _find_components(edges, len(image_hashes))


def find_perceptual_hash_clusters(image_hashes: NDArray[np.void]) -> Indices:
    """Return the connected components of matching perceptual hashes, shape (image_count,)."""
    unique_hashes, hash_indices = np.unique(image_hashes["perceptual_hash"].astype(np.uint64), return_inverse=True)
    edges = []
    # Similar hashes share a long run of bits, so some rotation sorts them adjacently. This avoids an all-pairs search.
    for shift in map(np.uint64, range(0, 64, 8)):
        order = np.argsort(unique_hashes << shift | unique_hashes >> (np.uint64(64) - shift))
        sorted_hashes = unique_hashes[order]
        for offset in range(1, 9):
            distances = np.bitwise_count(sorted_hashes[offset:] ^ sorted_hashes[:-offset])
            matches = np.flatnonzero(distances <= _MAX_HAMMING_DISTANCE)
            edges.append((order[matches], order[matches + offset]))
    return _find_components(edges, len(unique_hashes))[hash_indices]


def compute_thumbnail_distances(left: Thumbnails, right: Thumbnails) -> NDArray[np.float32]:
    """Return the distance of each pair of rows, shape (pair_count,). That of near-duplicates is at most 1."""
    errors = np.abs(left.astype(np.float32) - right)
    # The smaller gradient counts, so a detail that only one image has gets no allowance.
    allowance = _MAX_SHIFT * np.minimum(_compute_luma_gradients(left), _compute_luma_gradients(right))
    luma_errors, chroma_errors = np.maximum(errors[:, :256] - allowance, errors[:, :256] / 4), errors[:, 256:]
    max_errors = np.maximum(luma_errors.max(1), chroma_errors.max(1))
    rms_errors = np.sqrt(np.maximum(np.square(luma_errors).mean(1), np.square(chroma_errors).mean(1)))
    return np.maximum(max_errors / _MAX_ABSOLUTE_ERROR, rms_errors / _MAX_RMS_ERROR)


def _compute_luma_gradients(thumbnails: Thumbnails) -> NDArray[np.float32]:
    vertical, horizontal = np.gradient(thumbnails[:, :256].reshape(-1, 16, 16).astype(np.float32), axis=(1, 2))
    return (np.abs(vertical) + np.abs(horizontal)).reshape(-1, 256)


def _cluster_thumbnails(thumbnails: Thumbnails) -> Indices:
    """Return a cluster ID for each row, independent of the rows' order.

    Pairs are merged nearest first. An image always joins its nearest match, but two clusters merge only if their
    representatives match. Otherwise a product in a continuous range of colors would chain into one cluster.
    """
    unique_rows, row_indices = np.unique(thumbnails.view(f"V{THUMBNAIL_SIZE}")[:, 0], return_inverse=True)
    thumbnails = unique_rows[:, None].view(np.uint8)
    representatives = np.arange(len(thumbnails))
    members: dict[int, list[int]] = {}
    for pair in _find_matching_pairs(thumbnails):
        source, target = sorted(representatives[pair].tolist(), key=lambda index: len(members.get(index, ())))
        if source == target or (
            source in members and compute_thumbnail_distances(*thumbnails[[[source], [target]]]) > 1
        ):
            continue
        moved = members.pop(source, [source])
        members.setdefault(target, [target]).extend(moved)
        representatives[moved] = target
    return representatives[row_indices]


def _find_matching_pairs(thumbnails: Thumbnails) -> Indices:
    """Return the indices (pair_count, 2) of near-duplicates, nearest first, from a search on the lowest frequencies."""
    basis = np.cos(np.outer(np.arange(6), np.arange(16) + 0.5) * np.pi / 16)
    basis /= np.linalg.norm(basis, axis=1, keepdims=True)
    # Each feature is the RMS amplitude of one luma frequency, or the mean of one chroma plane.
    projection = block_diag(np.kron(basis, basis).T / 16, *np.full((2, 64, 1), 1 / 64)).astype(np.float32)
    starts = range(0, len(thumbnails), _BLOCK_SIZE)
    features = np.concatenate([thumbnails[start : start + _BLOCK_SIZE] @ projection for start in starts])
    pairs = find_neighbor_pairs(features, _SEARCH_RADIUS, _NEIGHBOR_COUNT)
    pairs = np.random.default_rng(0).permutation(pairs)  # ties in sorted order would chain
    blocks = np.array_split(pairs, len(pairs) // _BLOCK_SIZE + 1)
    distances = np.concatenate([compute_thumbnail_distances(*thumbnails[block.T]) for block in blocks])
    order = np.argsort(distances, kind="stable")
    return pairs[order[distances[order] <= 1]]


def _link_equal(indices: Indices, labels: NDArray[np.integer]) -> Edges:
    """Link each of `indices` to the first one with the same label."""
    _, first_indices, label_indices = np.unique(labels, return_index=True, return_inverse=True)
    return indices, indices[first_indices][label_indices]


def _find_components(edges: list[Edges], node_count: int) -> Indices:
    sources, targets = map(np.concatenate, zip(*edges, strict=True))
    graph = coo_array((np.ones(len(sources), bool), (sources, targets)), shape=(node_count, node_count))
    return connected_components(graph, directed=False)[1]
