"""The one training loop."""

import json
import math
from contextlib import ExitStack, closing
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastproto.data.episodes import PretrainingClouds, TrainingEpisodes
from fastproto.data.loading import ahead
from fastproto.data.protocols import Stream, generator
from fastproto.driver import distributed
from fastproto.driver.checkpoints import CHECKPOINT, Checkpoint
from fastproto.driver.models import NUMERICAL_ERRORS, EpisodeError, FewShot, Model, Pretraining
from fastproto.driver.recipes import SCHEDULES, Recipe
from fastproto.driver.runs import RunFolder
from fastproto.states import load_state, under

OPTIMISERS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}

Parameters = dict[str, torch.nn.Parameter]


def seed_torch(seed: int, *position: int) -> None:
    """Make torch's next random numbers (initial weights, dropout) depend on the arguments alone."""
    value = int(generator(seed, Stream.MODEL, *position).integers(2**63))
    torch.default_generator.manual_seed(value)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(value)


def fit(
    model: FewShot | Pretraining,
    items: TrainingEpisodes | PretrainingClouds,
    recipe: Recipe,
    settings: dict[str, Any],
    output: Path,
    *,
    resume: bool,
    workers: int = 0,
) -> None:
    """Train to the recipe's last step. The weights that are kept are the latest, never the best by some score.

    A step takes the next `recipe.batch_size` items, which the processes share out. The main one keeps the run folder.
    """
    settings = json.loads(json.dumps(settings | asdict(recipe) | {"precision": model.precision}))
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimiser = _optimiser(parameters, recipe)
    size, own = recipe.batch_size, distributed.share(recipe.batch_size)

    def state(step: int) -> Checkpoint:
        moments = {
            f"optimiser.{name}.{moment}": value
            for name, parameter in parameters.items()
            for moment, value in optimiser.state.get(parameter, {}).items()
        }
        return Checkpoint(model.state_dict() | moments, step, settings)

    with ExitStack() as stack:
        run = RunFolder(output, stack)
        start = _restore(model, optimiser, parameters, distributed.from_main(lambda: run.open(state(0), resume=resume)))
        if start:
            distributed.say(f"{output} is at step {start} of {recipe.steps}")
        model.train()
        steps, mean_loss = range(start, recipe.steps), 0.0
        numbers = (step * size + slot for step in steps for slot in own)
        loaded = stack.enter_context(closing(ahead(items.__getitem__, numbers, workers, len(own))))
        progress = stack.enter_context(distributed.progress(steps, "training", recipe.steps, "step", start))
        for step in progress:
            factor = SCHEDULES[recipe.schedule](step / recipe.steps)
            for group in optimiser.param_groups:
                group["lr"] = group["initial_lr"] * factor
            model.done = step / recipe.steps
            batch: list[Any] = list(islice(loaded, len(own)))
            # Clouds pass through the model together, and episodes one by one.
            passes: list[Any] = [batch] if isinstance(model, Pretraining) else batch
            try:
                optimiser.zero_grad()
                losses = []
                for number, part in enumerate(passes, start=step * size + own.start):
                    seed_torch(settings["seed"], number)
                    objective = model.loss(part) * (len(own) / len(passes) / size)
                    objective.backward()
                    losses.append(objective.detach())
                loss, norm = _update(model, optimiser, parameters, torch.stack(losses).sum())
            except NUMERICAL_ERRORS as error:
                names = ", ".join(items.describe(step * size + slot) for slot in range(size))
                raise EpisodeError(f"training stopped at step {step}, on {names}: {error}") from error

            mean_loss += (loss - mean_loss) / min(step - start + 1, 100)
            progress.set_postfix_str(f"loss {mean_loss:.4g}", refresh=False)
            if distributed.is_main():
                run.log({"step": step, "loss": loss, "gradient_norm": norm, "rate": recipe.rate * factor})
                if step + 1 == recipe.steps or run.save_is_due():
                    run.save(state(step + 1))
    if steps:
        distributed.say(f"saved {output / CHECKPOINT} at step {recipe.steps}; recent loss {mean_loss:.4g}")
    distributed.from_main(lambda: None)  # no process returns before the checkpoint is there


def _optimiser(parameters: Parameters, recipe: Recipe) -> torch.optim.Optimizer:
    groups: dict[float, list[tuple[str, torch.nn.Parameter]]] = {}
    for name, parameter in parameters.items():
        in_backbone = name.startswith("encoder.backbone.")
        rate = recipe.encoder_rate if in_backbone and recipe.encoder_rate is not None else recipe.rate
        rate *= recipe.block_factor if in_backbone and ".blocks." in name else 1
        groups.setdefault(rate, []).append((name, parameter))
    return OPTIMISERS[recipe.optimiser](
        [{"params": group, "initial_lr": rate} for rate, group in groups.items()],
        weight_decay=recipe.weight_decay,
        fused=True,
    )


def _update(
    model: Model, optimiser: torch.optim.Optimizer, parameters: Parameters, loss: Tensor
) -> tuple[float, float]:
    """Take one step along the gradients of all processes, and return the loss and the gradient's norm."""
    if distributed.processes() > 1:
        _combine(model, list(parameters.values()), loss)
    gradients = [parameter.grad for parameter in parameters.values() if parameter.grad is not None]
    value, norm = torch.stack([loss, torch.nn.utils.get_total_norm(gradients)]).tolist()
    if not (math.isfinite(value) and math.isfinite(norm)):
        raise FloatingPointError(f"the loss is {value:g} and its gradient's norm {norm:g}")
    optimiser.step()
    return value, norm


@torch.no_grad()
def _combine(model: Model, parameters: list[torch.nn.Parameter], loss: Tensor) -> None:
    """Sum the processes' losses and gradients, and give all the same running statistics."""
    users = loss.new_tensor([parameter.grad is not None for parameter in parameters])
    gradients = [torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters]
    distributed.add_up([loss, users, *gradients])
    for parameter, gradient, used in zip(parameters, gradients, users.tolist(), strict=True):
        parameter.grad = gradient if used else None
    # In float64 the mean of equal values is that value, so a constant buffer does not drift.
    buffers = list(model.buffers())
    means = [buffer.double() for buffer in buffers]
    distributed.add_up(means)
    for buffer, total in zip(buffers, means, strict=True):
        buffer.copy_(total / distributed.processes())


def _restore(model: Model, optimiser: torch.optim.Optimizer, parameters: Parameters, saved: Checkpoint) -> int:
    """Load a run's state, and return the number of steps that it has taken."""
    state = {name: value for name, value in saved.tensors.items() if not name.startswith("optimiser.")}
    load_state(model, state, "the run's checkpoint")
    for name, parameter in parameters.items():
        if moments := under(f"optimiser.{name}", saved.tensors):
            optimiser.state[parameter] = {moment: value.to(parameter.device) for moment, value in moments.items()}
    return saved.step
