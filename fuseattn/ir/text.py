"""The canonical text of a mask, or of a spec and its policy. It is parsed, never evaluated.

version = 2; v0 = mul.f32 score 0.125; v1 = le.bool key<70 query<70; v2 = where.f32 v1 v0 -inf; ...; score = v2; ...
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from .analysis.masks import Mask
from .dtypes import DType
from .expr import AXES, INDEX_LIMIT, ROW_MAX, ROW_SUM, SCORE, WEIGHTED, Expr, const, index, load, node, scalar, walk
from .policy import DEFAULT_POLICY, Policy
from .primitives import Scalar
from .spec import MAX_NODES, SCORE_READS, Spec, SpecError, check_types
from .text_versions import current_statements, versioned

_NAMED = {leaf.op: leaf for leaf in (SCORE, ROW_MAX, ROW_SUM, WEIGHTED)} | {"True": const(True), "False": const(False)}
_SPEC_FLAGS = ("any_shift", "latent", "tf32", "residual", "passes_tangents")
_POLICY_FLAGS = ("autotune", "batch_invariant", "dynamic_kv_len", "fp8", "uncalibrated")
_EXPRESSIONS = ("q", "k", "v", "dropout_mask")
_FIELDS = ("score", "output", "dtype", "layout", "row_outputs", *_EXPRESSIONS, *_SPEC_FLAGS, "variant", *_POLICY_FLAGS)


def spec_text(spec: Spec, policy: Policy = DEFAULT_POLICY) -> str:
    optional = {
        **dict(zip(_EXPRESSIONS, (*spec.operands, spec.dropout_mask), strict=True)),
        **{flag: getattr(spec, flag) for flag in _SPEC_FLAGS},
        **vars(policy),
    }
    required = {"score": [spec.score], "output": [spec.output], "dtype": [spec.dtype.value], "layout": spec.layout}
    return _text(required | {"row_outputs": spec.row_outputs} | {name: [x] for name, x in optional.items() if x})


def mask_text(mask: Mask) -> str:
    return _text({"mask": mask.roots})


def _text(fields: Mapping[str, Any]) -> str:
    names: dict[Any, str] = {}
    statements: list[str] = []
    for expr in walk(*(word for words in fields.values() for word in words if isinstance(word, Expr))):
        if expr.args or expr.op == "load":
            names[expr] = f"v{len(statements)}"
            op = f"tensor{expr.value}" if expr.op == "load" else expr.op
            statements.append(" ".join([names[expr], "=", f"{op}.{expr.dtype.value}", *(names[a] for a in expr.args)]))
        else:
            names[expr] = _leaf_text(expr)
    statements += [
        f"{name} = {' '.join(names.get(w) or str(w) for w in words)}" for name, words in fields.items() if words
    ]
    return versioned(statements)


def _leaf_text(leaf: Expr) -> str:
    if leaf.op == "scalar":
        slot, positive = leaf.value_as(Scalar)
        return f"{'size' if positive else 'int'}{slot}"
    if leaf.op in AXES and leaf.value != INDEX_LIMIT:
        return f"{leaf.op}<{leaf.value}"
    return repr(leaf)


def parse_spec(text: str) -> Spec:
    """The spec that `spec_text` printed, in this release or an earlier one. Anything else raises `SpecError`."""
    return _parse(text)[0]


def parse_policy(text: str) -> Policy:
    return _parse(text)[1]


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> tuple[Spec, Policy]:
    names, fields = _statements(text, _FIELDS)

    def word(name: str) -> str:
        if len(words := fields.get(name, [])) != 1:
            raise SpecError(f"the field {name!r} is missing or malformed")
        return words[0]

    def flags(known: Sequence[str]) -> dict[str, Any]:
        if wrong := [name for name in known if name in fields and word(name) != "True"]:
            raise SpecError(f"{wrong[0]} cannot be {word(wrong[0])[:60]!r}")
        return {name: name in fields for name in known}

    score, output, dtype = map(word, ("score", "output", "dtype"))
    if not all(re.fullmatch("[0-4]", axis) for axis in fields.get("layout", [""])):
        raise SpecError("the field 'layout' is missing or malformed")
    q, k, v, dropout_mask = (_operand(word(name), names) if name in fields else None for name in _EXPRESSIONS)
    spec = Spec(
        score=_operand(score, names),
        output=_operand(output, names),
        dtype=_dtype(dtype),
        layout=tuple(map(int, fields["layout"])),
        row_outputs=tuple(_operand(row, names) for row in fields.get("row_outputs", ())),
        operands=(q, k, v),
        dropout_mask=dropout_mask,
        **flags(_SPEC_FLAGS),
    )
    return spec, Policy(word("variant") if "variant" in fields else None, **flags(_POLICY_FLAGS))


@functools.lru_cache(maxsize=1024)
def parse_mask(text: str) -> Mask:
    names, fields = _statements(text, ("mask",))
    roots = [_operand(word, names) for word in fields.get("mask", ())]
    if len(roots) not in (2, 3) or any(root.dtype is not DType.BOOL or root.reads - SCORE_READS for root in roots):
        raise SpecError("a mask is two or three conditions on indices and loads")
    return Mask(roots[0], roots[1], roots[2] if len(roots) == 3 else None)


def _statements(text: str, known: Sequence[str]) -> tuple[dict[str, Expr], dict[str, list[str]]]:
    names = dict(_NAMED)
    fields: dict[str, list[str]] = {}
    statements = current_statements(text)
    if len(statements) > 4 * MAX_NODES:  # a mask's conditions can outgrow the score that they come from
        raise SpecError("the text is too long")
    for statement in statements:
        target, _, rest = statement.partition(" = ")
        words = rest.split()
        if words and target in known and target not in fields:
            fields[target] = words
        elif words and re.fullmatch(r"v[0-9]{1,4}", target) and target not in names:
            names[target] = _operation(words[0], tuple(_operand(word, names) for word in words[1:]))
        else:
            raise SpecError(f"cannot read the statement {statement[:60]!r}")
    return names, fields


def _dtype(word: str) -> DType:
    try:
        return DType(word)
    except ValueError:
        raise SpecError(f"unknown type {word[:60]!r}") from None


def _operation(word: str, args: tuple[Expr, ...]) -> Expr:
    op, _, suffix = word.partition(".")
    dtype = _dtype(suffix)
    if tensor := re.fullmatch(r"tensor([0-9]{1,3})", op):
        check_types("load", dtype, args)
        return load(int(tensor[1]), dtype, args)
    if op == "load" or not args:
        raise SpecError(f"{op[:60]!r} is no operation on these arguments")
    check_types(op, dtype, args)
    return node(op, dtype, args)


def _operand(word: str, names: dict[str, Expr]) -> Expr:
    if word in names:
        return names[word]
    if (axis := re.fullmatch(r"([a-z]+)(?:<([1-9][0-9]{0,9}))?", word)) and axis[1] in AXES:
        return index(axis[1], min(int(axis[2] or INDEX_LIMIT), INDEX_LIMIT))
    if given := re.fullmatch(r"(size|int)([0-9]{1,3})", word):
        return scalar(int(given[2]), positive=given[1] == "size")
    if re.fullmatch(r"-?[0-9]{1,19}", word):
        return const(int(word))
    if re.fullmatch(r"nan|-?(inf|[0-9]{1,30}(\.[0-9]{1,30})?(e[-+][0-9]{1,3})?)", word):
        return const(float(word))
    raise SpecError(f"unknown operand {word[:60]!r}")
