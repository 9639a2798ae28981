"""Simplifies the interactions of a ranker: one query with many keys, and each field with each other."""

from __future__ import annotations

import numpy as np

from unflow import prims as p
from unflow.compiler.optimize.folding import collected
from unflow.compiler.optimize.polynomials import leaves, polynomial
from unflow.compiler.optimize.registry import is_constant, made_by, only_use_of, rewrite
from unflow.dtypes import Array
from unflow.ir.sizes import same, same_shape
from unflow.ir.values import Tensor

_QUERY, _KEYS, _BOTH = (1, 0), (0, 1), (1, 1)
"""The terms, as powers of the query and of the keys."""
_FEWEST_REPEATED, _LEAST_REPETITION = 16, 3
_SPARSEST_PAIRS = 4
"""A product of matrices finds so many inner products in the time that a sum takes for one."""


@rewrite(p.affine)
def factor_out_query(x: Tensor, w: Array, bias: Array) -> Tensor | None:
    """`concat([q, k, q - k, q * k]) @ W -> k @ (A + q * B) + q @ C`, for any such parts in any order.

    That makes a small matrix for each row of the batch, and no tensor of four times the keys' size.
    """
    mixed = only_use_of(x, p.concat_p)
    if mixed is None or x.ndim != 3 or mixed.params["axis"] != 2:
        return None
    parts = [
        tiled.operands[0] if (tiled := made_by(part, p.broadcast_p)) else part for part in mixed.operands
    ]
    batch, steps, depth = mixed.operands[0].shape
    found = list(leaves(parts, 2))
    query = next((each for each in reversed(found) if same_shape(each.shape, (batch, 1, depth))), None)
    keys = next((each for each in parts if same_shape(each.shape, (batch, steps, depth))), None)
    if query is None or keys is None:
        return None
    query = next((each for each in parts if same_shape(each.shape, query.shape)), query)
    if query is keys:  # One step has a query's shape.
        return None
    if not all(same(part.shape[2], depth) for part in mixed.operands):
        return None
    mixes = [polynomial(part, [query, keys]) for part in parts]
    factors = [
        {term: float(factor) for term, factor in mix.items()}
        for mix in mixes
        if mix and mix.keys() <= {_QUERY, _KEYS, _BOTH} and not any(map(np.ndim, mix.values()))
    ]
    weights = collected(factors, np.split(w, len(parts))) if len(factors) == len(parts) else None
    if weights is None:
        return None
    # A term that is absent is left out: as a matrix of zeros, it would make NaN of an infinite query.
    own = weights[_KEYS]
    if _BOTH in weights:
        own = p.reshape(query, [batch, depth, 1]) * weights[_BOTH] + own
    return p.matmul(keys, own) + (p.affine(query, weights[_QUERY], bias) if _QUERY in weights else bias)


@rewrite(p.concat_p)
def repeated_parts_as_gather(*parts: Tensor, axis: int) -> Tensor | None:
    """`concat([a, a, b, a, c, b]) -> gather(concat([a, b, c]), constants)`, as for all pairs of fields.

    A gather is not stored, and its code does not grow with the number of pairs.
    """
    if len(parts) < _FEWEST_REPEATED or axis == parts[0].ndim - 1 or parts[0].dtype not in p.FLOATS:
        return None
    distinct = {id(part): part for part in parts}
    if not 1 < len(distinct) <= len(parts) // _LEAST_REPETITION:
        return None
    if not all(same(part.shape[axis], 1) for part in distinct.values()):
        return None
    places = {key: at for at, key in enumerate(distinct)}
    indices = np.array([places[id(part)] for part in parts])
    return p.gather(p.concat(list(distinct.values()), axis), indices, axis)


@rewrite(p.reduce_sum)
def inner_products_of_pairs(x: Tensor, *, axes: tuple[int, ...]) -> Tensor | None:
    """`sum(a[i] * b[j], -1) -> (a @ b.T)[i, j]`, where constant indices choose a good part of all pairs."""
    product = only_use_of(x, p.multiply) if axes == (x.ndim - 1,) and x.dtype in p.FLOATS else None
    sides = [only_use_of(each, p.gather_p) for each in product.operands] if product else []
    if not sides or not all(side and side.params["axis"] == x.ndim - 2 for side in sides):
        return None
    (a, rows), (b, columns) = (side.operands for side in sides if side)
    if not all(is_constant(at) and at.shape == x.shape[-2:-1] for at in (rows, columns)):
        return None
    (*batch, height, depth), width = a.shape, b.shape[-2]
    if type(height) is not int or type(width) is not int or not same_shape(b.shape, (*batch, width, depth)):
        return None
    are_inside = all(((at >= 0) & (at < size)).all() for at, size in ((rows, height), (columns, width)))
    if not are_inside or not 0 < height * width <= rows.size * _SPARSEST_PAIRS:
        return None
    products = p.reshape(p.matmul(a, p.moveaxis(b, -1, -2)), [*batch, height * width])
    return p.gather(products, rows.astype(np.int64) * width + columns, -1)
