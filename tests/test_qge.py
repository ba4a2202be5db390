import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div

from fastproto.methods import build_method
from fastproto.prototypes import unpack
from tests.episodes import assert_same_values_and_gradients, each_cloud, random_episode, shake

SMALL = {"protonet": {}, "attmpti": {"prototypes": 6, "neighbours": 15}, "warm": {"tokens": 5}}
LOSSES = [
    {},
    {"bpa": False, "hr_weight": 10},
    {"hr_loss": "release"},
    {"hr_distance": "reverse-kl"},
    {"student_temperature": 0.5, "teacher_temperature": 5},
    {"hr_distance": "l1"},
    {"hr_distance": "l2"},
]


def make_qge(base, **options):
    torch.manual_seed(0)
    return shake(build_method(f"{base}-qge", 6, **SMALL[base], **options), 0.1).double().eval()


def literal_distance(options, prototypes, logits, labels):
    kind = options.get("hr_distance", "kl")
    if kind in ("l1", "l2"):
        student, teacher = (torch.stack([rows.mean(0) for rows in unpack(side)]) for side in prototypes)
        return (student - teacher.detach()).abs().pow(int(kind[1])).mean()
    student = (logits[0] / options.get("student_temperature", 1)).log_softmax(1)
    teacher = (logits[1].detach() / options.get("teacher_temperature", 1)).log_softmax(1)
    if options.get("hr_loss") == "release":
        return sum(cross_entropy(student[labels == c], teacher[labels == c].exp()) for c in range(3)) / 3
    pair = (student, teacher) if kind == "kl" else (teacher, student)
    return kl_div(*(side[labels >= 0] for side in pair), reduction="batchmean", log_target=True)


@pytest.mark.parametrize("options", LOSSES, ids=str)
@pytest.mark.parametrize("base", SMALL)
def test_the_loss_equals_its_formula(base, options):
    (support, query), qge = random_episode(), make_qge(base, **options)
    own = [torch.where((y == way) | (y == 0), y, -1) for way, (_, y) in enumerate(each_cloud(query), start=1)]
    sources = support, query._replace(labels=torch.cat(own))
    prototypes = qge.adapt(qge.method.prototypes(support), query.features), qge.method.prototypes(sources[1])
    logits = [qge.method.logits(side, query.features) for side in prototypes]
    losses = [qge.method.loss(side, source, query) for side, source in zip(prototypes, sources, strict=True)]
    if base == "warm":
        unit = 0.1 * query.features.detach().var(0, correction=0).sum().sqrt()
        logits = [side / unit for side in logits]
        losses = [
            cross_entropy(side, query.labels, ignore_index=-1) + own / unit / (query.labels >= 0).sum()
            for side, own in zip(logits, losses, strict=True)
        ]
    literal = losses[1] + options.get("hr_weight", 1) * literal_distance(options, prototypes, logits, query.labels)
    literal = literal if options.get("hr_loss") == "release" else literal + losses[0]
    inputs = [support.features, query.features, *qge.parameters()]
    assert_same_values_and_gradients(qge.episode_loss(support, query), literal, inputs, 1e-6)


@pytest.mark.parametrize("base", SMALL)
def test_with_both_plug_ins_off_it_is_the_plain_method(base):
    (support, query), qge = random_episode(), make_qge(base, bpa=False, hr=False)
    plain = build_method(base, 6, **SMALL[base]).double()
    plain.load_state_dict({key.removeprefix("method."): value for key, value in qge.state_dict().items()})
    assert torch.equal(qge(support, query.features), plain(support, query.features))
    assert torch.equal(qge.episode_loss(support, query), plain.episode_loss(support, query))


@pytest.mark.parametrize("scale", [1, 100])
@pytest.mark.parametrize("base", ["protonet", "warm"])
def test_adaptation_alone_learns_where_the_query_background_lies(base, scale):
    support, query = random_episode(ways=1, shots=1, points=100, dim=24, dtype=torch.float32)
    misplaced = torch.where(support.labels[:, None] == 0, -support.features, support.features)
    support, query = (
        support._replace(features=scale * misplaced.detach()),
        query._replace(features=scale * query.features.detach()),
    )
    torch.manual_seed(0)
    qge = build_method(f"{base}-qge", 24, **SMALL[base], bpa_normalise=True)

    def accuracy():
        return (qge.eval()(support, query.features).argmax(1) == query.labels)[query.labels >= 0].float().mean()

    before, optimiser = accuracy(), torch.optim.Adam(qge.adaptation.parameters(), 0.01)
    for _ in range(30):
        optimiser.zero_grad()
        qge.train().episode_loss(support, query).backward()
        optimiser.step()
    assert before < 0.7 < 0.95 < accuracy()
