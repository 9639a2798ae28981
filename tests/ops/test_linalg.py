"""Diagonals, factorisations, solvers and special functions, against TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from oracle import check
from tensorflow.python.framework import test_util

raw = tf.raw_ops
floats = st.sampled_from([np.float32, np.float64, np.complex64, np.complex128])
batches = st.sampled_from([(), (2,), (2, 1), (0,)])
sizes = st.integers(0, 5)
seeds = st.integers(0, 2**16)
aligns = st.sampled_from(["LEFT_LEFT", "LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT"])
bands = st.lists(st.integers(-3, 3), min_size=1, max_size=2).map(sorted)


def normal(seed, shape, dtype=np.float64):
    real, imag = np.random.default_rng(seed).normal(size=(2, *shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def dominant(seed, batch, size, dtype):
    return normal(seed, (*batch, size, size), dtype) + 8 * np.eye(size, dtype=dtype)


@given(batches, sizes, sizes, st.sampled_from([np.float32, np.int64, np.complex64]), seeds)
def test_main_diagonals_are_read_written_and_spread(batch, rows, columns, dtype, seed):
    def build(x):
        diagonal = raw.MatrixDiagPart(input=x)
        spread = raw.Diag(diagonal=diagonal)
        changed = raw.MatrixSetDiag(input=x, diagonal=-diagonal)
        return diagonal, raw.MatrixDiag(diagonal=diagonal), changed, spread, raw.DiagPart(input=spread)

    check(build, (normal(seed, (*batch[:1], rows, columns)) * 9).astype(dtype))


@given(batches, st.integers(1, 5), st.integers(1, 5), bands, aligns)
def test_bands_are_read_and_written_in_each_alignment(batch, rows, columns, k, align):
    def build(x):
        new = raw.MatrixDiagPartV3(input=x, k=k, padding_value=np.float64(9), align=align)
        old = raw.MatrixDiagPartV2(input=x, k=k, padding_value=np.float64(9))
        changed = raw.MatrixSetDiagV3(input=x, diagonal=-new, k=k, align=align)
        return new, old, changed, raw.MatrixSetDiagV2(input=x, diagonal=-old, k=k)

    check(build, normal(0, (*batch, rows, columns)), fails=...)


@given(st.integers(1, 3), bands, aligns, st.sampled_from([-1, 3, 4]), st.sampled_from([-1, 3, 5]))
def test_bands_become_matrices_of_the_size_asked_for(length, k, align, rows, columns):
    def build(x):
        options = {
            "diagonal": x,
            "k": k,
            "num_rows": rows,
            "num_cols": columns,
            "padding_value": np.float64(7),
        }
        return raw.MatrixDiagV3(align=align, **options), raw.MatrixDiagV2(**options)

    check(build, normal(0, (2, k[-1] - k[0] + 1, length)), fails=...)


@given(batches, sizes, sizes, st.integers(-1, 3), st.integers(-1, 3))
def test_band_part_zeroes_the_rest_even_if_infinite(batch, rows, columns, lower, upper):
    check(tf.linalg.band_part, np.full((*batch, rows, columns), np.inf, np.float32), lower, upper, fails=...)


@given(batches, sizes, floats, seeds, st.booleans(), st.booleans())
def test_square_systems_are_solved(batch, size, dtype, seed, lower, adjoint):
    def build(a, b):
        return (
            raw.MatrixInverse(input=a, adjoint=adjoint),
            raw.MatrixSolve(matrix=a, rhs=b, adjoint=adjoint),
            raw.MatrixTriangularSolve(matrix=a, rhs=b[None], lower=lower, adjoint=adjoint),
            raw.MatrixDeterminant(input=a),
            raw.LogMatrixDeterminant(input=a),
            raw.Cholesky(input=tf.matmul(a, a, adjoint_b=True)),
            raw.MatrixSquareRoot(input=a),
        )

    check(build, dominant(seed, batch, size, dtype), normal(seed, (*batch, size, 2), dtype))


def test_logarithm_and_eigenvalues_of_general_matrices():
    check(lambda a: [tf.linalg.logm(a), tf.linalg.eigvals(a)], dominant(1, (2,), 4, np.complex128))


@pytest.mark.parametrize("matrix", [[[1, 1], [1, 1]], [[np.nan, 1], [1, 1]], [[0, 0], [1, -1]]], ids=str)
def test_singular_matrices_raise_or_give_nan(matrix):
    x = np.float64([matrix, np.eye(2)])
    for op in (tf.linalg.inv, tf.linalg.lu, lambda x: tf.linalg.solve(x, x)):
        check(op, x, fails=True)
    check(lambda x: [tf.linalg.slogdet(x), tf.linalg.svd(x, compute_uv=False)], x)
    # After a failure, TensorFlow leaves old memory above the diagonal.
    check(lambda x: tf.linalg.band_part(tf.linalg.cholesky(x), -1, 0), x)


@given(batches, sizes, sizes, st.sampled_from([np.float64, np.complex128]), seeds, st.booleans())
def test_factors_have_tensorflows_signs(batch, rows, columns, dtype, seed, full):
    def build(x, square):
        return (
            raw.Qr(input=x, full_matrices=full),
            raw.Svd(input=tf.math.real(x), full_matrices=full),
            raw.Svd(input=x, compute_uv=False).s,
            raw.Lu(input=square),
            raw.SelfAdjointEigV2(input=square, compute_v=False).e,
        )

    check(build, normal(seed, (*batch, rows, columns), dtype), normal(seed, (*batch, rows, rows), dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
@pytest.mark.parametrize("size", [0, 1, 5])
def test_eigenvectors_have_tensorflows_signs(dtype, size):
    check(tf.linalg.eigh, normal(0, (2, size, size), dtype))


@pytest.mark.parametrize("shape", [(2, 2), (4, 2), (1, 3)])
def test_complex_singular_vectors_have_tensorflows_phases(shape):
    check(tf.linalg.svd, normal(0, shape, np.complex128))


def test_large_matrices_factor_as_small_ones_do():
    check(lambda x: [tf.linalg.lu(x), tf.linalg.eigh(x)], normal(0, (2, 33, 33)))


def test_the_names_of_early_graphs_mean_the_same():
    def build(a):
        test_util.set_producer_version(a.graph, 10)
        definite, diagonal = tf.matmul(a, a, adjoint_b=True), raw.BatchMatrixDiagPart(input=a)
        return (
            [
                op(input=definite)
                for op in (raw.BatchCholesky, raw.BatchMatrixInverse, raw.BatchMatrixDeterminant)
            ],
            [op(matrix=a, rhs=a) for op in (raw.BatchMatrixSolve, raw.BatchMatrixTriangularSolve)],
            [op(input=a) for op in (raw.BatchSvd, raw.BatchSelfAdjointEigV2, raw.MatrixExponential)],
            [op(input=a) for op in (raw.SelfAdjointEig, raw.BatchSelfAdjointEig)],
            raw.BatchMatrixSolveLs(matrix=a, rhs=a, l2_regularizer=0.1),
            raw.BatchMatrixBandPart(input=a, num_lower=1, num_upper=0),
            raw.BatchMatrixSetDiag(input=raw.BatchMatrixDiag(diagonal=diagonal), diagonal=-diagonal),
        )

    check(build, normal(0, (2, 3, 3)))


def test_wide_singular_vectors_match_up_to_sign():
    check(lambda x: [abs(part) for part in tf.linalg.svd(x)], normal(0, (18, 20)))


@given(batches, st.integers(1, 5), sizes, st.sampled_from([np.float64, np.complex128]), seeds, st.booleans())
def test_least_squares_match(batch, rows, columns, dtype, seed, fast):
    def build(a, b):
        return raw.MatrixSolveLs(matrix=a, rhs=b, l2_regularizer=0.5, fast=fast)

    check(build, normal(seed, (*batch, rows, columns), dtype), normal(seed + 1, (*batch, rows, 2), dtype))


@given(st.integers(1, 5), floats, seeds, st.booleans(), st.booleans())
def test_banded_systems_are_solved(size, dtype, seed, lower, flag):
    def build(diagonals, b):
        above, main, below = tf.split(diagonals, 3, -2)
        band = tf.concat([main, below] if lower else [above, main], -2)[..., :size, :]
        return (
            raw.TridiagonalSolve(diagonals=diagonals, rhs=b, partial_pivoting=flag),
            raw.TridiagonalMatMul(superdiag=above, maindiag=main, subdiag=below, rhs=b),
            raw.BandedTriangularSolve(matrix=band, rhs=b, lower=lower, adjoint=flag),
        )

    diagonals = normal(seed, (2, 3, size), dtype) + np.array([[0], [8], [0]], dtype)
    check(build, diagonals, normal(seed, (2, size, 2), dtype))


@pytest.mark.parametrize("pivoting", [True, False])
def test_tridiagonal_systems_that_break_down_give_nan(pivoting):
    diagonals = np.float64([[[1, 0], [1, 1], [0, 1]], [[1, 0], [0, 1], [0, 1]]])
    check(
        lambda a, b: raw.TridiagonalSolve(diagonals=a, rhs=b, partial_pivoting=pivoting),
        diagonals,
        np.ones((2, 2, 1)),
    )


def test_cross_products_need_three_elements():
    check(tf.linalg.cross, np.int32([[1, 2, 3]]), np.int32([[-4, 5, 7]]))
    check(tf.linalg.cross, np.ones(4), np.ones(4), fails=True)


UNARY = ["Lgamma", "Digamma", "Erfinv", "Ndtri", "Dawsn", "Expint", "FresnelSin", "FresnelCos", "Spence"] + [
    f"Bessel{kind}" for kind in ["I0", "I1", "I0e", "I1e", "J0", "J1", "K0", "K1", "K0e", "K1e", "Y0", "Y1"]
]
POINTS = [np.nan, -np.inf, -2, -1.5, -1, 0, 1e-3, 0.3, 1, 2, 2.5, 7, np.inf]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_special_functions_match_at_poles_and_outside_their_domains(dtype):
    check(lambda x: [getattr(raw, name)(x=x) for name in UNARY], np.array(POINTS, dtype))


@pytest.mark.parametrize("function", [tf.math.igamma, tf.math.igammac, tf.math.zeta, tf.math.polygamma])
def test_special_functions_of_two_numbers_match(function):
    finite = np.float64(POINTS[2:-1])
    check(lambda a, x: tf.unstack(function(a, x), len(finite)), finite[:, None], finite)


def test_incomplete_beta_broadcasts_only_scalars():
    a, x = np.meshgrid([-1, 0.5, 3], [-1, 0, 0.3, 1, 2])
    check(tf.math.betainc, a, np.float64(2), x)
    check(tf.math.betainc, a, a[:1], x, fails=True)


def test_digamma_is_the_same_at_both_zeros():
    check(tf.math.digamma, np.float32([0.0, -0.0]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_special_functions_at_poles_nan_and_infinities(dtype):
    values = np.array([np.nan, np.inf, -np.inf, 0, 1, -1, 2, 0.5, -2.5, 3], dtype)
    a, b, x = (each.ravel() for each in np.meshgrid(values, values, values))
    functions = tf.math.igamma, tf.math.igammac, tf.math.zeta, tf.math.polygamma
    check(lambda a, x: [each(a, x) for each in functions], a, x)
    settled = (a != 0) & (b != 0)  # At zero, TensorFlow's answer depends on its version.
    check(tf.math.betainc, a[settled], b[settled], x[settled])


@pytest.mark.parametrize(("lower", "adjoint"), [(True, False), (True, True), (False, False), (False, True)])
@pytest.mark.parametrize(("dtype", "columns"), [(np.float32, 1), (np.float64, 17), (np.complex64, 2)])
def test_large_triangular_systems_read_only_their_triangle(lower, adjoint, dtype, columns):
    normal = np.random.default_rng(0).standard_normal
    matrix = (normal((2, 1, 131, 131)) / 20 + 2 * np.eye(131)).astype(dtype)
    matrix *= 1 + 1j if dtype is np.complex64 else 1
    matrix[..., *(np.triu_indices(131, 1) if lower else np.tril_indices(131, -1))] = np.nan
    rhs = normal((3, 131, columns)).astype(dtype)
    check(lambda a, b: tf.linalg.triangular_solve(a, b, lower, adjoint), matrix, rhs, modes=["default"])
