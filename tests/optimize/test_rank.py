"""Detection of aliased and nearly collinear columns."""

import numpy as np
from dense_objectives import build_information
from numpy.testing import assert_allclose

from bigglm.optimize.rank import RankTracker

X = np.random.default_rng(0).normal(size=(50, 3))


def resolve_rank(x):
    """Update a tracker, as successive passes would, until its basis resolves the rank of `x`."""
    size = x.shape[1]
    tracker = RankTracker(size, True)
    while True:
        columns = x @ tracker.basis.to_original(np.eye(size))
        information = build_information(columns.T @ columns, (x**2).sum(axis=0))
        if tracker.update_rank(tracker.factorize(information)):
            return tracker


def test_full_rank_keeps_the_original_basis():
    tracker = resolve_rank(X)
    assert not (tracker.aliased or tracker.excluded.any() or len(tracker.basis.replaced_indices))
    assert_allclose(tracker.column_norms, np.linalg.norm(X, axis=0))


def test_linear_dependency_gives_its_null_vector():
    tracker = resolve_rank(np.column_stack([X, X[:, 0] + 3 * X[:, 2]]))
    (null_vector,) = tracker.aliased.vectors.T
    assert_allclose(null_vector / null_vector[3], [-1, 0, -3, 1], atol=1e-10)
    assert tracker.excluded.sum() == 1


def test_zero_column_is_aliased():
    tracker = resolve_rank(X * [1, 0, 1])
    assert list(tracker.excluded) == list(tracker.aliased.undetermined_mask) == [False, True, False]


def test_nearly_collinear_column_is_replaced_by_its_residual():
    x = np.column_stack([X[:, :2], X[:, 0] + 1e-6 * X[:, 2]])
    tracker = resolve_rank(x)
    columns = x @ tracker.basis.to_original(np.eye(3))
    assert not tracker.aliased
    assert np.linalg.cond(columns / np.linalg.norm(columns, axis=0)) < 10


def test_singularity_caused_by_weights_is_reported_as_lost_rank():
    tracker = resolve_rank(X)
    assert not tracker.has_lost_rank(tracker.factorize(build_information(X.T @ X)))
    assert tracker.has_lost_rank(tracker.factorize(build_information(X[:2].T @ X[:2])))
