"""Query-guided enhancement: two plug-ins for any prototype method (Ning et al., ACM MM 2023)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fastproto import ops
from fastproto.adaptation import BackgroundAdaptation, spread
from fastproto.checks import check_choice, check_not_negative, check_positive
from fastproto.method import Clouds, Method, occupied
from fastproto.prototypes import cross_entropy, group_means, reachable, unpack


def teacher_support(query: Clouds) -> Clouds:
    """Return the query as a support set. With one cloud per way, a way's points count only in its own cloud."""
    if len(query.offsets) != query.ways + 1:
        return query
    groups = ops.cloud_groups(query.features, query.labels, query.ways + 1, query.offsets)
    stray = (query.labels > 0) & (query.labels != groups // (query.ways + 1) + 1)
    return query._replace(labels=query.labels.long().masked_fill(stray, -1))


@dataclass
class Rectification:
    """Holistic Rectification's measure of how far a student is from its teacher, whom it does not move.

    Only the classes that both have prototypes for take part.
    """

    distance: str
    released: bool  # the soft cross-entropy, averaged per true class, in place of the mean KL divergence
    student_temperature: float
    teacher_temperature: float

    def __post_init__(self) -> None:
        check_choice("hr_distance", self.distance, ("kl", "reverse-kl", "l1", "l2"))
        check_positive(student_temperature=self.student_temperature, teacher_temperature=self.teacher_temperature)

    def between_logits(self, student: Tensor, teacher: Tensor, labels: Tensor) -> Tensor:
        classes = student.shape[1]
        labels = reachable(teacher, reachable(student, labels))
        shared = ((student != -torch.inf) & (teacher != -torch.inf)).any(0)
        student, teacher = (
            (torch.where(labels[:, None] >= 0, logits[:, shared], 0) / temperature).log_softmax(1)
            for logits, temperature in (
                (student, self.student_temperature),
                (teacher.detach(), self.teacher_temperature),
            )
        )
        if self.distance == "reverse-kl":
            terms = student.exp() * (student - teacher)
        else:
            terms = teacher.exp() * (-student if self.released else teacher - student)
        groups, count = (labels, classes) if self.released else (labels.clamp_max(0), 1)
        return group_means(terms.sum(1, keepdim=True), groups, count)[0].mean()

    def between_prototypes(self, student: Tensor, teacher: Tensor) -> Tensor:
        shared = occupied(student).any(1) & occupied(teacher).any(1)
        student, teacher = (
            torch.stack([rows.sum(0) / max(len(rows), 1) for rows in unpack(prototypes)])[shared]
            for prototypes in (student, teacher.detach())
        )
        gaps = (student - teacher).abs() if self.distance == "l1" else (student - teacher).square()
        return gaps.sum() / max(gaps.numel(), 1)


class QGE(Method):
    """A method with Background Prototype Adaptation (BPA) and, in training, Holistic Rectification (HR).

    HR's teacher is the method itself, without BPA, on prototypes from the query's own features and labels.

    Args:
        bpa, hr: which of the two are on.
        bpa_design, bpa_foreground, bpa_shared, bpa_heads, bpa_normalise: see `BackgroundAdaptation`.
        hr_loss: "paper" is the student's loss + the teacher's + `hr_weight` * their distance. "release" has no
            student's loss, and balances the distance over classes.
        hr_distance: between predictions, KL(teacher || student) ("kl") or its reverse ("reverse-kl"); or between
            each class's mean prototypes ("l1", "l2").
        student_temperature, teacher_temperature: divide the logits in the KL divergence.
    """

    def __init__(
        self,
        method: Method,
        dim: int = 192,
        *,
        bpa: bool = True,
        bpa_design: str = "gated",
        bpa_foreground: bool = False,
        bpa_shared: bool = True,
        bpa_heads: int = 3,
        bpa_normalise: bool = False,
        hr: bool = True,
        hr_loss: str = "paper",
        hr_distance: str = "kl",
        hr_weight: float = 1.0,
        student_temperature: float = 1.0,
        teacher_temperature: float = 1.0,
    ) -> None:
        super().__init__()
        check_choice("hr_loss", hr_loss, ("paper", "release"))
        check_not_negative(hr_weight=hr_weight)
        adaptation = BackgroundAdaptation(
            dim, bpa_design, foreground=bpa_foreground, shared=bpa_shared, heads=bpa_heads, normalise=bpa_normalise
        )
        rectification = Rectification(hr_distance, hr_loss == "release", student_temperature, teacher_temperature)
        self.method, self.hr_weight = method, hr_weight
        self.adaptation, self.rectification = adaptation if bpa else None, rectification if hr else None

    def prototypes(self, support: Clouds) -> Tensor:
        return self.method.prototypes(support)

    def adapt(self, prototypes: Tensor, query: Tensor) -> Tensor:
        """Return the prototypes after BPA."""
        return prototypes if self.adaptation is None else self.adaptation(prototypes, query)

    def logits(self, prototypes: Tensor, query: Tensor) -> Tensor:
        return self.method.logits(self.adapt(prototypes, query), query)

    def loss(self, prototypes: Tensor, support: Clouds, query: Clouds) -> Tensor:
        student, hr = self.adapt(prototypes, query.features), self.rectification
        if hr is None:
            return self.method.loss(student, support, query)
        answers = teacher_support(query)
        teacher = self.method.prototypes(answers)
        student_logits, student_loss = self._assess(student, support, query)
        teacher_logits, teacher_loss = self._assess(teacher, answers, query)
        if hr.distance in ("l1", "l2"):
            distance = hr.between_prototypes(student, teacher)
        else:
            distance = hr.between_logits(student_logits, teacher_logits, query.labels)
        return teacher_loss + self.hr_weight * distance + (0 if hr.released else student_loss)

    def _assess(self, prototypes: Tensor, support: Clouds, query: Clouds) -> tuple[Tensor, Tensor]:
        """Return HR's logits for these prototypes, and their loss."""
        logits = self.method.logits(prototypes, query.features)
        return logits, cross_entropy(logits, query.labels)


class DistanceQGE(QGE):
    """QGE for WARM, whose logits are negated distances and whose own loss is a sum of distances over the query.

    HR measures both in units of `hr_scale` times the query's spread, and the loss per point, so that its terms
    weigh alike on features of any scale. The cross-entropy stays beside that loss, whose margin is zero for a tie:
    BPA could meet it by copying the foreground's prototypes.
    """

    def __init__(
        self, method: Method, dim: int = 192, *, hr_scale: float = 0.1, bpa_normalise: bool = True, **options: Any
    ) -> None:
        super().__init__(method, dim, bpa_normalise=bpa_normalise, **options)
        check_positive(hr_scale=hr_scale)
        self.hr_scale = hr_scale

    def _assess(self, prototypes: Tensor, support: Clouds, query: Clouds) -> tuple[Tensor, Tensor]:
        unit, points = self.hr_scale * spread(query.features), (query.labels >= 0).sum().clamp_min(1)
        logits = self.method.logits(prototypes, query.features) / unit
        own = self.method.loss(prototypes, support, query)
        return logits, cross_entropy(logits, query.labels) + own / (unit * points)
