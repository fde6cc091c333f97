"""Finds the queries and keys among the matmuls that a score reads.

In latent attention the keys begin with the values: they are one tensor, a concatenation, or two matmuls that are added.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from ...ir.build import apply, substitute
from ...ir.expr import Expr, const, find, walk
from ...ir.primitives import MatchOp
from ...ir.spec import MAX_LATENT_SIZES, NARROW_HEAD_SIZE
from ..index.maps import Index, Indexer, MatmulElement, Position, Variable, flattened, variables_in
from ..index.strided import view_of
from ..trace import refusal
from ..trace.sizes import product
from ..trace.values import Value
from .contractions import Contraction, as_contraction
from .elementwise import hold_the_same
from .operands import Operand, find_operand


@dataclass(frozen=True)
class Dots:
    """The first matmul of a site."""

    score: Expr  # with the operands' scales, and one product in place of two that are added
    matmuls: tuple[Value, ...]
    q: Operand
    k: Operand  # of latent keys, only what follows the values
    free: frozenset[Variable]  # what only the queries read
    summed: list[Variable]  # the features that the dot product sums over
    rest: list[Variable]  # the features of `k` if the keys are latent
    rest_of_q: Operand | None = None  # where it is a tensor of its own


def products_in(score: Expr) -> list[Expr]:
    return find(score, lambda expr: expr.op == MatchOp.PRODUCT)


def elements_in(score: Expr) -> list[MatmulElement]:
    return [leaf.value_as(MatmulElement) for leaf in products_in(score)]


@dataclass(frozen=True)
class _Product:
    leaf: Expr
    matmul: Contraction
    index: Index  # into the matmul's result
    side: int  # which operand the keys are

    def indices(self, summed: Position) -> tuple[Index, Index]:
        """Of the queries and of the keys."""
        found = self.matmul.indices(self.index, summed)
        return found[1 - self.side], found[self.side]


class DotFinder:
    def __init__(self, indexer: Indexer, key: Position) -> None:
        self._indexer, self._sizes, self._key = indexer, indexer.sizes, key

    def find(self, score: Expr, v: Operand | None, features: list[Variable]) -> Dots:
        """Without `v`, the keys are not taken to be latent."""
        reads = Counter(element.matmul for element in elements_in(score))  # one that is read twice can be only a bias
        leaves = (leaf for leaf in products_in(score) if reads[leaf.value_as(MatmulElement).matmul] == 1)
        if not (regular := [found for leaf in leaves if (found := self._regular(leaf))]):
            raise refusal.irregular_layout()
        for front, rest in (regular, regular[::-1]) if v and len(regular) == 2 else ():
            if v and (added := self._added(score, front, rest, v, features)):
                return added
        best = max(regular, key=self._merit)
        dots = self._plain(score, best)
        is_wide = self._sizes.example(best.matmul.length) > NARROW_HEAD_SIZE
        return (v and is_wide and self._joined(score, dots, best, v, features)) or dots

    def _summed(self, matmul: Contraction) -> Position:
        return self._indexer.axis(f"summed{matmul.result.position}", matmul.length)

    def _regular(self, leaf: Expr) -> _Product | None:
        """None unless it is read through a plain view, and exactly one operand runs along the keys."""
        element = leaf.value_as(MatmulElement)
        value, index = element.matmul, element.index
        matmul = as_contraction(value)
        assert matmul is not None
        if view_of(self._indexer, value, index) is None:
            return None
        keyed = [{x for x in variables_in(at) if x.is_key} for at in matmul.indices(index, self._summed(matmul))]
        sides = (side for side in (1, 0) if keyed[side] == set(self._key.variables) and not keyed[1 - side])
        return next((_Product(leaf, matmul, index, side) for side in sides), None)

    def _merit(self, found: _Product) -> tuple[int, int, int]:
        """The most elements, then the widest narrow head, then the earliest."""
        elements = self._sizes.count(variable.size for variable in variables_in(found.index))
        length = self._sizes.example(found.matmul.length)
        return elements, length if length <= NARROW_HEAD_SIZE else 0, -found.matmul.result.position

    def _operand(self, found: _Product, is_keys: bool, summed: Position) -> Operand:
        value = found.matmul.operands[found.side if is_keys else 1 - found.side]
        return find_operand(self._indexer, value, found.indices(summed)[is_keys], summed.variables)

    def _plain(self, score: Expr, found: _Product) -> Dots:
        summed = self._summed(found.matmul)
        q, k = (self._operand(found, is_keys, summed) for is_keys in (False, True))
        of_q, of_k = (frozenset(variables_in(index)) for index in found.indices(summed))
        return Dots(_scaled(score, found, q, k), (found.matmul.result,), q, k, of_q - of_k, summed.variables, [])

    def _is_same(self, keys: Operand, values: Operand) -> bool:
        return keys.dtype == values.dtype and hold_the_same(self._indexer, keys.view, values.view)

    def _joined(self, score: Expr, dots: Dots, found: _Product, v: Operand, features: list[Variable]) -> Dots | None:
        """Latent attention written as one matmul, whose keys begin with the values."""
        width = product(variable.size for variable in features)
        sizes = self._sizes.example(width), self._sizes.example(found.matmul.length - width)
        if not all(0 < size <= limit for size, limit in zip(sizes, MAX_LATENT_SIZES, strict=True)):
            return None
        rest = self._indexer.axis("rest", found.matmul.length - width)
        front, k = (self._operand(found, True, at) for at in (flattened(features), rest + width))
        if not self._is_same(front, v) or (k.scale, k.dtype) != (front.scale, front.dtype):
            return None
        return replace(dots, score=_scaled(score, found, dots.q, k), k=k, rest=rest.variables)

    def _added(self, score: Expr, front: _Product, rest: _Product, v: Operand, features: list[Variable]) -> Dots | None:
        """Latent attention written as `q_front @ v.mT + q_rest @ k_rest.mT`."""
        width = product(variable.size for variable in features)
        if not features or not self._sizes.equal(width, front.matmul.length):
            return None
        q, latent = (self._operand(front, is_keys, flattened(features)) for is_keys in (False, True))
        sizes = (width, rest.matmul.length)
        if not self._is_same(latent, v) or not all(map(self._sizes.assume_at_most, sizes, MAX_LATENT_SIZES)):
            return None
        dots = self._plain(score, rest)
        factors = {front.leaf: q.scale * latent.scale, rest.leaf: dots.q.scale * dots.k.scale}
        rows = set(dots.q.view.variables) - set(dots.summed)
        alike = rows == set(q.view.variables) - set(features) and (q.dtype, v.dtype) == (dots.q.dtype, dots.k.dtype)
        shared_alike = rows - set(dots.k.view.variables) == rows - set(v.view.variables)
        if not alike or not shared_alike:
            return None
        for total in (expr for expr in walk(score) if expr.op == "add"):
            terms = dict(map(_as_multiple, total.args))
            if terms.keys() == factors.keys() and len({terms[leaf] * factors[leaf] for leaf in terms}) == 1:
                merged = apply("mul", front.leaf, terms[front.leaf] * factors[front.leaf])
                if products_in(substitute(score, {total: const(1.0)})):
                    return None  # one of them is also read alone
                summed = [Variable(("summed",), width + rest.matmul.length)]
                matmuls = (front.matmul.result, rest.matmul.result)
                return Dots(
                    substitute(score, {total: merged}), matmuls, q, dots.k, dots.free, summed, dots.summed, dots.q
                )
        return None


def _scaled(score: Expr, found: _Product, q: Operand, k: Operand) -> Expr:
    return substitute(score, {found.leaf: apply("mul", found.leaf, q.scale * k.scale)})


def _as_multiple(term: Expr) -> tuple[Expr, float]:
    return (term.args[0], term.args[1].number) if term.op == "mul" and term.args[1].is_const else (term, 1.0)
