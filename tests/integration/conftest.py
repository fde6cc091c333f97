from unittest import mock

import pytest
import torch._inductor.config


@pytest.fixture
def without_codegen():
    """Inductor calls each ATen operator as it is, which spares the C++ compiler's seconds."""
    with torch._inductor.config.patch(fallback_by_default=True, selective_decompose=True):
        yield


@pytest.fixture
def without_inductor():
    """The graph that Inductor would get runs as it is. Yields the mock of its entry."""
    with mock.patch("torch._inductor.compile_fx.compile_fx", side_effect=lambda graph, *_, **__: graph) as entry:
        yield entry
