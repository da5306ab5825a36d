"""Sparse products, as graph networks use them."""

import pytest
import torch
from common import data, gap, net

import precaudit

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
LINKS = (torch.rand(64, 64, generator=torch.Generator().manual_seed(0)) < 0.1).float()


def from_edges(dense):
    edges = LINKS.nonzero().T
    return torch.sparse_coo_tensor(edges, dense[edges[0], edges[1]], dense.shape).coalesce()


PRODUCTS = {
    "coo": lambda dense, x: torch.sparse.mm(dense.to_sparse(), x),
    "csr": lambda dense, x: dense.to_sparse_csr() @ x,
    "from edges": lambda dense, x: from_edges(dense) @ x,
    "transposed twice": lambda dense, x: torch.sparse.mm(dense.T.to_sparse().t(), x),
    "scaled": lambda dense, x: torch.sparse.mm((dense * 3).to_sparse() / 3, x),
}


def step(product):
    model, x = net(), data()[0]
    with precaudit.trace(model, quiet=True) as run:
        normalised = LINKS / (LINKS.sum(1, keepdim=True) + 2)
        out = precaudit.watch("out", product(normalised, model(x)))
        out.square().sum().backward()
        shadows = run.shadow(out), run.shadow(model.up.weight.grad)
    assert not run.unaudited and not run.findings
    return run, shadows


@pytest.mark.parametrize("name", PRODUCTS)
def test_it_is_rounding_against_the_dense_product(name):
    (dense, true), (sparse, shadows) = step(torch.mm), step(PRODUCTS[name])
    assert max(map(gap, shadows, true)) < 1e-14
    assert precaudit.compare(dense, sparse).verdict in ("identical", "reduction_order")


@pytest.mark.parametrize("name", ["coo", "csr"])
def test_a_transposed_adjacency_is_a_bug(name):
    transposed = step(lambda dense, x: PRODUCTS[name](dense.T, x))[0]
    assert precaudit.compare(step(torch.mm)[0], transposed).verdict == "different_math"


def test_learned_edge_weights_get_their_gradients_shadow():
    def gradient(dtype, shadow=lambda tensor: tensor):
        weights = torch.linspace(-1, 1, int(LINKS.sum())).to(dtype).requires_grad_()
        adjacency = torch.sparse_coo_tensor(LINKS.nonzero().T, weights.sigmoid(), LINKS.shape)
        torch.sparse.mm(adjacency, data()[0].to(dtype)).square().sum().backward()
        return shadow(weights.grad)

    with precaudit.trace(quiet=True) as run:
        found = gradient(torch.float32, run.shadow)
    assert (
        not run.unaudited and 0 < run.ops[-1].total.rel < 1e-5 and gap(found, gradient(torch.float64)) < 1e-6
    )


def test_the_room_that_coalesce_leaves_unused_is_no_data():
    def traced(leftover, transposed):
        edges = LINKS.nonzero().T.repeat(1, 2)
        adjacency = torch.sparse_coo_tensor(edges, torch.ones(edges.shape[1]), LINKS.shape).coalesce()
        torch.empty(0).set_(adjacency.values().untyped_storage())[len(adjacency.values()) :] = leftover
        return step(lambda _, x: (adjacency.t() if transposed else adjacency) @ x)[0]

    diff = precaudit.compare(traced(1.0, False), traced(2.0, True))
    assert (diff.verdict, diff.origin.op) == ("different_math", "aten.t")


def embedded(*, sparse, parts=1, factor=1.0):
    torch.manual_seed(0)
    model = torch.nn.Embedding(16, 8, sparse=sparse)
    with precaudit.trace(model, quiet=True) as run:
        for ids in torch.randint(16, (64,)).chunk(parts):
            model(ids).sin().sum().mul(factor).backward()
    return run


def test_a_sparse_gradient_is_compared_with_the_dense_one():
    dense = embedded(sparse=False)
    assert precaudit.compare(dense, embedded(sparse=True)).verdict in ("identical", "reduction_order")
    assert precaudit.compare(dense, embedded(sparse=True, factor=1.001)).verdict == "different_math"


def test_a_write_to_a_sparse_gradient_leaves_the_verdict_open():
    diff = precaudit.compare(embedded(sparse=False), embedded(sparse=True, parts=3))
    assert (diff.verdict, diff.origin.op) == ("undetermined", "aten.add_")
