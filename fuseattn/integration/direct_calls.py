"""Has Inductor's generated code call our operators without torch's dispatcher, which costs more than a launch.

    buf1 = attention.default.at_call_site(("<digest>", s0), (arg0, arg1, ...), lambda: (view(arg0, ...), ...))

The digest and the symbols after it stand for all but the tensors' addresses. `runtime/call_sites.py` takes the call.
"""

from __future__ import annotations

import ast
import functools
import hashlib

from ..ops.registry import AT_CALL_SITE, DIRECT, DIRECT_OPERATORS
from ..torch_private.inductor import WrapperTensor, call_by_attribute


def register() -> None:
    for operator in DIRECT_OPERATORS:
        call_by_attribute(operator, functools.partial(_call, str(operator)))


def _call(operator: str, args: list[str], keywords: list[str], tensors: list[WrapperTensor]) -> tuple[str, list[str]]:
    text, bases = _tuple_of(args), [tensor.base for tensor in tensors]
    tree = ast.parse(text)
    variables = _variables(tree)
    names = {x.id for x in variables}
    if keywords or not names.issuperset(bases):
        return DIRECT, [*args, *keywords]
    sizes = sorted(names - {*bases})
    sizes += [f"{x.base}.{what}" for x in tensors if x.hides_symbols for what in ("shape", "stride()")]
    for variable in variables:  # so that layers share their key
        variable.id = f"_{bases.index(variable.id)}" if variable.id in bases else variable.id
    described = operator, ast.unparse(tree), [tensor.layout for tensor in tensors]
    digest = hashlib.sha256(repr(described).encode()).hexdigest()[:32]
    return AT_CALL_SITE, [_tuple_of([repr(digest), *sizes]), _tuple_of(bases), f"lambda: {text}"]


def _variables(tree: ast.AST) -> list[ast.Name]:
    """The names that are not those of functions and modules."""
    nodes = list(ast.walk(tree))
    others = [x.func for x in nodes if isinstance(x, ast.Call)] + [
        x.value for x in nodes if isinstance(x, ast.Attribute)
    ]
    return [x for x in nodes if isinstance(x, ast.Name) and x not in others]


def _tuple_of(texts: list[str]) -> str:
    return f"({''.join(f'{text}, ' for text in texts)})"
