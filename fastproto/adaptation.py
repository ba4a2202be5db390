"""QGE's Background Prototype Adaptation: the support's background prototypes move towards the query's background."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from fastproto.checks import check_choice, check_positive
from fastproto.ops.arguments import as_float
from fastproto.prototypes import pack, unpack

_DROPOUT = 0.2

# The cross-attentions of each design: from the prototypes to the query, to their rivals, and to the guide.
DESIGNS = {
    "gated": ("query", "rivals", "guide"),
    "no-query": ("rivals", "guide"),
    "no-gate": ("query", "guide"),
    "no-rectifier": ("query", "rivals"),
    "attention": ("query",),
    "mlp": ("guide",),
    "difference": ("query", "rivals", "guide"),
    "projection": ("query", "rivals", "guide"),
}


def spread(features: Tensor) -> Tensor:
    """Return the root-mean-square distance of the rows from their mean, or 1 where it is zero. It has no gradient."""
    features = as_float("features", features).detach()
    value = torch.linalg.vector_norm(features - features.mean(0)) / max(len(features), 1) ** 0.5
    return torch.where(value == 0, 1, value)


class Bottleneck(nn.Module):
    """Two linear layers, with half the output's width between them."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        hidden = (outputs + 1) // 2
        self.down, self.dropout, self.up = nn.Linear(inputs, hidden), nn.Dropout(_DROPOUT), nn.Linear(hidden, outputs)

    def forward(self, rows: Tensor) -> Tensor:
        return self.up(self.dropout(self.down(rows).relu()))


class CrossAttention(nn.Module):
    """rows + Bottleneck(attention from the rows to a context). It starts as the identity."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        width = -(-dim // heads) * heads
        self.query, self.key, self.value = (nn.Linear(dim, width) for _ in range(3))
        self.output, self.heads = Bottleneck(width, dim), heads
        nn.init.zeros_(self.output.up.weight)
        nn.init.zeros_(self.output.up.bias)

    def forward(self, rows: Tensor, context: Tensor) -> Tensor:
        queries, keys, values = (
            part.unflatten(1, (self.heads, -1)).transpose(0, 1)[None]  # (1, heads, rows, channels)
            for part in (self.query(rows), self.key(context), self.value(context))
        )
        attended = scaled_dot_product_attention(queries, keys, values, dropout_p=_DROPOUT if self.training else 0.0)
        return rows + self.output(attended[0].transpose(0, 1).flatten(1))


class BackgroundAdaptation(nn.Module):
    """With background B, foreground F and query Q: B' = R(B, U * (1 - sigmoid(MLP(V)))), U = C1(B, Q), V = C2(B, F).

    Args:
        design: one of `DESIGNS`; all but "gated" are the paper's ablations.
        foreground: also adapt each way's prototypes, with the background as their rivals.
        shared: C1, C2 and R are one module, as in the release, and not three, as in the paper.
        normalise: work on features centred and scaled by the query's, so that their unit does not matter.
    """

    def __init__(
        self,
        dim: int,
        design: str = "gated",
        *,
        foreground: bool = False,
        shared: bool = True,
        heads: int = 3,
        normalise: bool = False,
    ) -> None:
        super().__init__()
        check_choice("bpa_design", design, DESIGNS)
        check_positive(dim=dim, bpa_heads=heads)
        self.design, self.foreground, self.shared, self.normalise = design, foreground, shared, normalise
        names = ("shared",) if shared else DESIGNS[design]
        self.attention = nn.ModuleDict({name: CrossAttention(dim, heads) for name in names})
        if design in ("gated", "no-query", "no-rectifier"):
            self.gate = Bottleneck(dim, dim)
        elif design == "mlp":
            self.mlp = Bottleneck(3 * dim, dim)
        elif design == "projection":
            self.projection = nn.Linear(2 * dim, dim)

    def forward(self, prototypes: Tensor, query: Tensor) -> Tensor:
        """Return adapted prototypes (classes, slots, dim). With no background, way or query, nothing changes."""
        background, *ways = unpack(prototypes)
        if not (len(background) and any(len(way) for way in ways) and len(query)):
            return prototypes
        query = as_float("query", query)
        adapted = self._adapt(background, torch.cat(ways), query)
        if self.foreground:
            ways = [self._adapt(way, background, query) if len(way) else way for way in ways]
        return pack([adapted, *ways])

    def _adapt(self, own: Tensor, rivals: Tensor, query: Tensor) -> Tensor:
        if not self.normalise:
            return self._rectify(own, rivals, query)
        centre, unit = query.detach().mean(0), spread(query) / query.shape[1] ** 0.5
        return self._rectify(*((rows - centre) / unit for rows in (own, rivals, query))) * unit + centre

    def _rectify(self, own: Tensor, rivals: Tensor, query: Tensor) -> Tensor:
        def attend(name: str, context: Tensor) -> Tensor:
            if name not in DESIGNS[self.design]:
                return own
            return self.attention["shared" if self.shared else name](own, context)

        u, v = attend("query", query), attend("rivals", rivals)
        match self.design:
            case "no-gate" | "attention":
                guide = u
            case "mlp":
                guide = self.mlp(torch.cat([own, rivals.mean(0).expand_as(own), query.mean(0).expand_as(own)], 1))
            case "difference":
                guide = u - v
            case "projection":
                guide = self.projection(torch.cat([u, v], 1))
            case _:
                guide = u * (1 - self.gate(v).sigmoid())
        return attend("guide", guide) if "guide" in DESIGNS[self.design] else guide
