"""Train a language model, then show its validation loss and a sample of its writing."""

import math

import torch
from torch import Tensor, nn

import surefoot
from surefoot.recipes.job import Job, Outcome
from surefoot.recipes.lm import data, writing
from surefoot.recipes.lm.models import build_model, build_tokenizer, loss_fn
from surefoot.recipes.lm.settings import Settings
from surefoot.recipes.lm.tokens import Tokenizer


def train(job: Job[Settings]) -> Outcome:
    settings = job.settings
    tokenizer = build_tokenizer(settings)
    text = data.load(job.data, tokenizer, settings)
    trainer = surefoot.Trainer(
        job.folder(),
        lambda: build_model(settings),
        loss_fn,
        **job.trainer_options(data=text.digest, best="min:loss"),
    )
    result = trainer.fit(text.train, text.valid, **job.fit_options())

    # A swarm's peer can be handed its last step by the others, before it has validated.
    loss = result.metrics.get("valid/loss") or trainer.evaluate(text.valid)["loss"]
    lines = [f"Validation loss after {result.step:,} steps: {_described(loss)}"]
    if text.test is not None:
        lines.append(f"Test loss: {_described(trainer.evaluate(text.test)['loss'])}")
    held_out = text.valid.tokens[: settings.context // 2].tolist()
    sample = _continued if settings.objective == "causal" else _filled
    return Outcome("\n".join([*lines, "", sample(trainer, tokenizer, settings, held_out)]))


def _described(loss: float) -> str:
    return f"{loss:.3f} (perplexity {math.exp(min(loss, 100)):,.1f})"


def _continued(
    trainer: surefoot.Trainer, tokenizer: Tokenizer, settings: Settings, held_out: list[int]
) -> str:
    prompt = held_out if settings.prompt is None else tokenizer.encode(settings.prompt).tolist()

    def write(model: nn.Module, batch: Tensor) -> list[str]:
        drawn = writing.continuation(
            model,
            batch[0],
            settings.sample_tokens,
            context=settings.context,
            temperature=writing.TEMPERATURE,
            seed=settings.seed,
        )
        return [tokenizer.decode(prompt + drawn)]

    return "Sample:\n" + trainer.predict([torch.tensor(prompt or [tokenizer.start])], write)[0]


def _filled(
    trainer: surefoot.Trainer, tokenizer: Tokenizer, settings: Settings, held_out: list[int]
) -> str:
    prompt = writing.with_gaps(settings.prompt or "", tokenizer)
    if not prompt:
        prompt = [tokenizer.mask if at % 7 == 3 else token for at, token in enumerate(held_out)]

    def write(model: nn.Module, batch: Tensor) -> list[str]:
        tokens = writing.filled(model, batch[0], tokenizer, context=settings.context)
        return [tokenizer.decode(tokens)]

    guess = trainer.predict([torch.tensor(prompt)], write)[0]
    return f"Sample, with gaps:\n{tokenizer.decode(prompt)}\n\nFilled in:\n{guess}"
