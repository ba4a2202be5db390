import pytest
import torch

from fastproto.adaptation import DESIGNS, BackgroundAdaptation
from fastproto.prototypes import pack, unpack
from tests.episodes import assert_same_values_and_gradients, shake


def literal_bottleneck(module, rows):
    return module.up(module.down(rows).relu())


def literal_attention(unit, rows, context):
    parts = (part.chunk(3, 1) for part in (unit.query(rows), unit.key(context), unit.value(context)))
    heads = [(q @ k.T / q.shape[1] ** 0.5).softmax(1) @ v for q, k, v in zip(*parts, strict=True)]
    return rows + literal_bottleneck(unit.output, torch.cat(heads, 1))


def literal_adaptation(module, own, rivals, query):
    def attend(name, context):
        return literal_attention(module.attention["shared" if module.shared else name], own, context)

    def gated(rows):
        return rows * (1 - literal_bottleneck(module.gate, attend("rivals", rivals)).sigmoid())

    means = torch.cat([rivals.mean(0), query.mean(0)]).expand(len(own), -1)
    return {
        "gated": lambda: attend("guide", gated(attend("query", query))),
        "no-query": lambda: attend("guide", gated(own)),
        "no-gate": lambda: attend("guide", attend("query", query)),
        "no-rectifier": lambda: gated(attend("query", query)),
        "attention": lambda: attend("query", query),
        "mlp": lambda: attend("guide", literal_bottleneck(module.mlp, torch.cat([own, means], 1))),
        "difference": lambda: attend("guide", attend("query", query) - attend("rivals", rivals)),
        "projection": lambda: attend(
            "guide", module.projection(torch.cat([attend("query", query), attend("rivals", rivals)], 1))
        ),
    }[module.design]()


@pytest.fixture
def rows():
    """Background, two ways and a query, of a width that three heads do not divide."""
    torch.manual_seed(0)
    return [torch.randn(count, 7, dtype=torch.float64, requires_grad=True) for count in (5, 8, 2, 20)]


@pytest.mark.parametrize(("shared", "foreground"), [(True, False), (False, True)])
@pytest.mark.parametrize("design", DESIGNS)
def test_each_design_equals_its_formula_and_uses_all_its_weights(rows, design, shared, foreground):
    background, *ways, query = rows
    module = shake(BackgroundAdaptation(7, design, shared=shared, foreground=foreground)).double().eval()
    literal = [literal_adaptation(module, background, torch.cat(ways), query)]
    literal += [literal_adaptation(module, way, background, query) if foreground else way for way in ways]
    ours = torch.cat(unpack(module(pack(rows[:3]), query)))
    assert_same_values_and_gradients(ours, torch.cat(literal), [*rows, *module.parameters()])
    ours.sum().backward()
    assert all(parameter.grad is not None for parameter in module.parameters())


@pytest.mark.parametrize("normalise", [False, True])
def test_untrained_adaptation_changes_nothing(rows, normalise):
    prototypes = pack(rows[:3])
    torch.testing.assert_close(BackgroundAdaptation(7, normalise=normalise).double()(prototypes, rows[3]), prototypes)


def test_normalised_adaptation_follows_a_change_of_unit(rows):
    module = shake(BackgroundAdaptation(7, normalise=True)).double().eval()
    moved = [300 * part + 50 for part in rows]
    torch.testing.assert_close(module(pack(moved[:3]), moved[3]), 300 * module(pack(rows[:3]), rows[3]) + 50)
