"""The training loop, and the run folder that it keeps."""

import json
import math
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from fastproto.data.episodes import PretrainingBatches, TrainingEpisodes
from fastproto.data.protocols import Stream, generator
from fastproto.driver.checkpoints import CHECKPOINT, Checkpoint, read_checkpoint, under, write_checkpoint
from fastproto.driver.files import require_writable
from fastproto.driver.models import NUMERICAL_ERRORS, EpisodeError, FewShot, Pretraining, load_state
from fastproto.driver.recipes import SCHEDULES, Recipe

METRICS = "metrics.jsonl"
SAVE_SECONDS = 20.0
OPTIMISERS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}

Parameters = dict[str, torch.nn.Parameter]


def seed_torch(seed: int, *position: int) -> None:
    """Make torch's next random numbers (initial weights, dropout) depend on the arguments alone."""
    value = int(generator(seed, Stream.MODEL, *position).integers(2**63))
    torch.default_generator.manual_seed(value)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(value)


def require_run_folder(output: Path, *, resume: bool) -> None:
    """Raise unless training may write to the folder."""
    require_writable(output / CHECKPOINT)
    if (output / CHECKPOINT).exists():
        if not resume:
            raise ValueError(f"{output} already holds a run; add --resume to continue it, or choose another --output")
    elif (output / METRICS).exists():
        raise ValueError(f"{output} already holds {METRICS}; choose another --output")


def fit(
    model: FewShot | Pretraining,
    batches: TrainingEpisodes | PretrainingBatches,
    recipe: Recipe,
    settings: dict[str, Any],
    output: Path,
    *,
    resume: bool,
) -> None:
    """Train to the recipe's last step. The weights that are kept are the latest, never the best by some score."""
    settings = json.loads(json.dumps(settings | asdict(recipe)))
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimiser = _optimiser(parameters, recipe)

    def save(step: int) -> None:
        moments = {
            f"optimiser.{name}.{moment}": value
            for name, parameter in parameters.items()
            for moment, value in optimiser.state.get(parameter, {}).items()
        }
        write_checkpoint(output / CHECKPOINT, Checkpoint(model.state_dict() | moments, step, settings))

    require_run_folder(output, resume=resume)
    if (output / CHECKPOINT).exists():
        start = _restore(model, optimiser, parameters, settings, output)
        print(f"{output} is at step {start} of {recipe.steps}")
    else:
        save(start := 0)

    model.train()
    saved_at, mean_loss = time.monotonic(), 0.0
    steps = range(start, recipe.steps)
    with (
        (output / METRICS).open("a+b") as log,
        tqdm(steps, "training", recipe.steps, initial=start, unit="step", leave=False, disable=None) as progress,
    ):
        log.seek(0)
        log.truncate(sum(len(log.readline()) for _ in range(start)))
        for step in progress:
            factor = SCHEDULES[recipe.schedule](step / recipe.steps)
            for group in optimiser.param_groups:
                group["lr"] = group["initial_lr"] * factor
            seed_torch(settings["seed"], step)
            try:
                loss, norm = _update(model, batches[step], optimiser, parameters)
            except NUMERICAL_ERRORS as error:
                raise EpisodeError(f"training stopped at {batches.describe(step)}: {error}") from error

            record = {"step": step, "loss": loss, "gradient_norm": norm, "rate": recipe.rate * factor}
            log.write(f"{json.dumps(record)}\n".encode())
            mean_loss += (loss - mean_loss) / min(step - start + 1, 100)
            progress.set_postfix_str(f"loss {mean_loss:.4g}", refresh=False)
            if step + 1 == recipe.steps or time.monotonic() - saved_at >= SAVE_SECONDS:
                log.flush()
                save(step + 1)
                saved_at = time.monotonic()
    if steps:
        print(f"saved {output / CHECKPOINT} at step {recipe.steps}; recent loss {mean_loss:.4g}")


def _optimiser(parameters: Parameters, recipe: Recipe) -> torch.optim.Optimizer:
    groups: dict[float, list[tuple[str, torch.nn.Parameter]]] = {}
    for name, parameter in parameters.items():
        in_backbone = name.startswith("encoder.backbone.")
        rate = recipe.encoder_rate if in_backbone and recipe.encoder_rate is not None else recipe.rate
        groups.setdefault(rate, []).append((name, parameter))
    return OPTIMISERS[recipe.optimiser](
        [{"params": group, "initial_lr": rate} for rate, group in groups.items()],
        weight_decay=recipe.weight_decay,
        fused=True,
    )


def _update(
    model: FewShot | Pretraining,
    batch: Any,
    optimiser: torch.optim.Optimizer,
    parameters: Parameters,
) -> tuple[float, float]:
    """Take one step, and return the loss and the gradient's norm."""
    optimiser.zero_grad()
    objective = model.loss(batch)
    objective.backward()
    gradients = [parameter.grad for parameter in parameters.values() if parameter.grad is not None]
    loss, norm = objective.item(), torch.nn.utils.get_total_norm(gradients).item()
    if not (math.isfinite(loss) and math.isfinite(norm)):
        raise FloatingPointError(f"the loss is {loss:g} and its gradient's norm {norm:g}")
    optimiser.step()
    return loss, norm


def _restore(
    model: torch.nn.Module,
    optimiser: torch.optim.Optimizer,
    parameters: Parameters,
    settings: dict[str, Any],
    output: Path,
) -> int:
    """Load the run's state, and return the number of steps that it has taken."""
    tensors, step, saved = read_checkpoint(output / CHECKPOINT)
    if changed := [name for name in settings if saved.get(name) != settings[name]]:
        changes = "; ".join(f"{name} was {saved.get(name)} and is now {settings[name]}" for name in changed[:3])
        raise ValueError(f"{output} holds a run with other settings ({changes}); repeat them or change --output")
    load_state(model, {name: value for name, value in tensors.items() if not name.startswith("optimiser.")}, output)
    for name, parameter in parameters.items():
        if moments := under(f"optimiser.{name}", tensors):
            optimiser.state[parameter] = {moment: value.to(parameter.device) for moment, value in moments.items()}
    return step
