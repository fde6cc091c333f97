"""What a rewritten graph and its spec look like. EXPECTTEST_ACCEPT=1 updates them."""

from math import inf

import torch
from expecttest import assert_expected_inline

from support import assert_fuses, positions, qkv, scores


def rewritten(program, *args):
    """The graph, with its nodes numbered and its spec one statement a line."""
    (graph,) = assert_fuses(program, *args).graphs
    names, lines = {}, []
    for node in graph.graph.nodes:
        if node.op == "placeholder":
            names[node] = node.name.removeprefix("l_").rstrip("_")
        elif node.op != "output":
            names[node] = f"t{len(lines)}"
            args = torch.fx.map_arg(node.args, names.get)
            text = ", ".join(map(str, args)).replace("'", "").replace("; ", "\n    ")
            lines.append(f"{names[node]} = {getattr(node.target, '__name__', node.target).split('.')[0]}({text})")
    return "\n".join(lines)


def test_causal_with_grouped_heads():
    def program(q, k, v):
        i, j = positions(q, k)
        k, v = k.repeat_interleave(3, 1), v.repeat_interleave(3, 1)
        return scores(q, k).masked_fill(j > i, -inf).softmax(-1) @ v

    assert_expected_inline(
        rewritten(program, *qkv(9, heads=6, kv_heads=2)),
        """\
t0 = reshape(q, [2, 2, 3, 9, 16])
t1 = reshape(k, [2, 2, 1, 9, 16])
t2 = reshape(v, [2, 2, 1, 9, 16])
t3 = attention(t0, t1, t2, [], [], version = 2
    v0 = add.i64 query<9 1
    v1 = le.bool v0 key<9
    v2 = mul.f32 score 0.25
    v3 = where.f32 v1 -inf v2
    v4 = div.f32 1.0 row_sum
    v5 = mul.f32 weighted v4
    score = v3
    output = v5
    dtype = f32
    layout = 0 1 2 3 4
    tf32 = True
    passes_tangents = True)
t4 = getitem(t3, 0)
t5 = reshape(t4, [12, 9, 16])
t6 = contiguous(t5)
t7 = reshape(t6, [2, 6, 9, 16])""",
    )


def test_padding_and_a_log_sum_exp():
    def program(q, k, v, padding):
        s = scores(q, k)
        s += padding[:, None, None] * -1e9
        return s.softmax(-1) @ v, s.logsumexp(-1)

    assert_expected_inline(
        rewritten(program, *qkv(9), torch.rand(2, 9) < 0.2),
        """\
t0 = getitem(padding, (slice(None, None, None), None, None))
t1 = mul(t0, -1000000000.0)
t2 = reshape(q, [2, 3, 1, 9, 16])
t3 = reshape(k, [2, 3, 1, 9, 16])
t4 = reshape(v, [2, 3, 1, 9, 16])
t5 = attention(t2, t3, t4, [t1], [], version = 2
    v0 = mul.f32 score 0.25
    v1 = tensor0.f32 batch<2 0 0 key<9
    v2 = add.f32 v0 v1
    v3 = div.f32 1.0 row_sum
    v4 = mul.f32 weighted v3
    v5 = abs.f32 row_max
    v6 = eq.bool v5 inf
    v7 = log.f32 row_sum
    v8 = add.f32 row_max v7
    v9 = where.f32 v6 row_max v8
    score = v2
    output = v4
    dtype = f32
    layout = 2 0 1 3 4
    row_outputs = v9
    tf32 = True
    passes_tangents = True)
t6 = getitem(t5, 0)
t7 = reshape(t6, [6, 9, 16])
t8 = getitem(t5, 1)
t9 = select(t8, 4, 0)
t10 = reshape(t9, [2, 3, 9])
t11 = to(t10, torch.float32, False, True)
t12 = contiguous(t11)
t13 = contiguous(t7)
t14 = reshape(t13, [2, 3, 9, 16])""",
    )
