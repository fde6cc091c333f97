"""Masks and biases that enter a checkpointed layer, or another subgraph, from outside."""

import functools
import math
from unittest import mock

import pytest
import torch
from torch import fx
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fuseattn
from dispatchers import as_for_a_gpu
from fuseattn import fusion
from fuseattn.passes.findings import Declined
from fuseattn.passes.pipeline import rewrite
from fuseattn.passes.rewrite import splice
from support import Recording, assert_gradients_like_eager, assert_trains, gradients, qkv, scores

LENGTH = 13
saving = functools.partial(checkpoint, use_reentrant=False)


def layer(q, k, v, bias):
    return (scores(q, k) + bias).softmax(-1) @ v


def dense(x):
    """A causal mask with padding, and a learned bias for each key."""
    at = torch.arange(x.shape[-1])
    visible = (at <= at[:, None]) & ((x[:, None, None] > -1) | (at == 0))
    return torch.where(visible, x[:, None, None].sin(), -math.inf)


def two_layers(q, k, v, x, call=saving):
    mask = dense(x)
    return call(layer, call(layer, q, k, v, mask), k, v, mask)


def inputs(length=LENGTH):
    return *qkv(length), torch.randn(2, length)


def matrices(module):
    """The nodes of queries by keys that any of its graphs still has."""
    nodes = (node for part in module.modules() if isinstance(part, fx.GraphModule) for node in part.graph.nodes)
    examples = ((node, node.meta.get("example_value", node.meta.get("val"))) for node in nodes)
    return [node for node, x in examples if isinstance(x, torch.Tensor) and x.shape.count(LENGTH) > 1]


def nested(q, k, v, x):
    def block(q, k, v, mask):
        return saving(layer, saving(layer, q, k, v, mask), k, v, mask * 2)

    return saving(block, q, k, v, dense(x))


def from_the_first_layer(q, k, v, x):
    def first(q, k, v, x):
        bias = dense(x.cumsum(-1))
        return layer(q, k, v, bias), bias, q.sin()

    out, bias, other = saving(first, q, k, v, x)
    return saving(layer, out, k, v, bias), other


def from_a_checkpoint_to_a_plain_layer(q, k, v, x):
    return layer(q, k, v, saving(lambda x: saving(lambda x: dense(x.cumsum(-1)), x), x)), layer(k, q, v, 0)


def frozen(q, k, v, x):
    with torch.no_grad():
        mask = dense(x)
    return saving(layer, saving(layer, q, k, v, mask + x[0]), k, v, dense(x).detach())


def overwritten(q, k, v, x):
    padding = x.detach().clone()
    mask = dense(padding)
    padding.neg_()
    other = dense(padding)
    out = saving(layer, saving(layer, q, k, v, mask), k, v, other)
    return out, padding.add_(1)


def written_between(q, k, v, x):
    mask = dense(x)
    return saving(layer, saving(layer, q, k, v, mask.clone()), k, v, mask.add_(x[1]))


@pytest.mark.parametrize(
    "program",
    [
        two_layers,
        nested,
        from_the_first_layer,
        from_a_checkpoint_to_a_plain_layer,
        frozen,
        overwritten,
        written_between,
    ],
)
def test_only_the_sources_of_a_mask_are_passed_on(program):
    assert not matrices(assert_trains(program, *inputs(), sites=2).graphs[0])


def test_a_mask_that_others_read_is_still_passed():
    def program(q, k, v, x):
        return saving(lambda q, mask: layer(q, k, v, mask) + mask[..., :1], q, dense(x))

    assert_trains(program, *inputs())


def test_a_bias_from_a_matmul_is_loaded():
    assert_trains(lambda q, k, v, x: saving(layer, q, k, v, x.T @ x + dense(x)), *inputs())


def test_a_size_that_the_subgraph_lacks_is_passed_in():
    def program(q, k, v, x):
        at = torch.arange(q.shape[2])
        return saving(layer, q, k, v, torch.where(at[:, None] - at < x.shape[0], 0.0, -math.inf)) * x.sum()

    backend = Recording()
    compiled = torch.compile(program, backend=backend, dynamic=True)
    for length, window in ((9, 5), (21, 7)):
        assert_gradients_like_eager(compiled, program, (*qkv(length), torch.randn(window)))
    assert [site.fused for site in backend.sites] == [True]


def test_a_float_that_dynamic_shapes_turn_into_a_tensor():
    def program(q, k, v, x, gain):
        return saving(lambda q, mask: layer(q * gain, k, v, mask), q, dense(x))

    assert_trains(program, *inputs(), 0.7, dynamic=True)


@pytest.fixture
def scheduling():
    with as_for_a_gpu():
        yield


@pytest.mark.usefixtures("scheduling")
def test_layers_share_one_schedule():
    def program(q, k, v, x):
        mask = dense(x)
        return saving(lambda q: saving(layer, layer(q, k, v, mask), k, v, mask), saving(layer, q, k, v, mask))

    backend = assert_trains(program, *qkv(512, heads=1), torch.randn(2, 512), sites=3)
    (schedule,) = backend.calls("tile_schedule")
    assert schedule.graph is backend.graphs[0].graph
    assert all(call.args[6].op == "placeholder" for call in backend.calls("trainable_attention"))


def test_a_fault_leaves_every_graph_as_it_was():
    def listing(graph):
        return [str(part.graph) for part in graph.modules()]

    def backend(graph, examples):
        before = listing(graph)
        with (
            mock.patch.object(splice.Emitter, "with_strides_of", side_effect=RuntimeError),
            pytest.warns(fuseattn.FallbackWarning),
        ):
            outcomes = rewrite(graph, examples, fusion.Options(), fusion.planning_for(None))
        assert [type(outcome) for outcome in outcomes] == [Declined, Declined]
        assert listing(graph) == before
        return graph

    gradients(torch.compile(from_the_first_layer, backend=backend), inputs())


def test_calls_that_share_a_subgraph():
    def program(q, k, v, x):
        return saving(layer, saving(layer, q, k, v, dense(x)), k, v, dense(-x).mT.clamp(min=-9))

    class Sharing(Recording):
        def __call__(self, graph, examples):
            first, second = graph.graph.find_nodes(op="get_attr")
            one, other = second.target, first.target
            second.target = other
            delattr(graph, one)
            return super().__call__(graph, examples)

    backend = Sharing()
    assert_gradients_like_eager(torch.compile(program, backend=backend), program, inputs())
    assert [site.fused for site in backend.sites] == [True, True]


def test_the_wrappers_of_an_exported_graph():
    class Model(torch.nn.Module):
        def forward(self, q, k, v, x):
            with torch.no_grad():
                mask = dense(x.cumsum(-1))
            with torch.autocast("cpu", enabled=False):
                return layer(q, k, v, mask)

    args = inputs()
    fused, report = fuseattn.fuse(torch.export.export(Model(), args).module(), args)
    assert_close(fused(*args), Model()(*args))
    assert [site.fused for site in report.sites] == [True] and not matrices(fused)


def test_selective_checkpointing_saves_no_matrix():
    def policy(_, op, *args, **kwargs):
        saves = op in (torch.ops.aten.bmm.default, torch.ops.fuseattn.attention_forward.default)
        return CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE

    def call(function, *args):
        return saving(function, *args, context_fn=functools.partial(create_selective_checkpoint_contexts, policy))

    saved, args = [], inputs()
    compiled = torch.compile(lambda *args: two_layers(*args, call=call), backend="fuseattn", options={"strict": True})
    assert_gradients_like_eager(compiled, two_layers, args)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape), id):
        compiled(*(x.requires_grad_() for x in args))
    assert saved and not [shape for shape in saved if shape.count(LENGTH) > 1]


SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "use_cache": False}
MODELS = {
    "LlamaModel": {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8},
    "BertModel": {"intermediate_size": 32, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "T5EncoderModel": {"d_kv": 8, "d_ff": 32, "dropout_rate": 0.0},
}


@pytest.mark.parametrize(("name", "reentrant"), [("LlamaModel", False), ("BertModel", True), ("T5EncoderModel", False)])
# Where the `kernels` package is installed, Llama's attention sets a context variable.
@torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
def test_transformers(name, reentrant):
    kind = getattr(pytest.importorskip("transformers"), name)
    model = kind(kind.config_class(**SMALL, **MODELS[name], attn_implementation="eager")).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    tokens, padding = torch.randint(50, (3, LENGTH)), torch.arange(LENGTH) >= torch.arange(3)[:, None] * 2
    upstream, backend = torch.randn(3, LENGTH, 32), Recording()

    def step(call):
        model.zero_grad()
        call(tokens, attention_mask=padding.long())[0].backward(upstream)
        return [weight.grad for weight in model.parameters()]

    assert_close(step(torch.compile(model, backend=backend)), step(model), atol=1e-3, rtol=1e-3)
    assert [site.reason for site in backend.sites] == [None, None]
    # T5's buckets remain for the check of their range, which stores nothing.
    assert not [node for node in matrices(backend.graphs[0]) if node.meta["example_value"].dim() > 2]
