"""Train a language model, then show its validation loss and a sample of its writing."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import surefoot
from surefoot.recipes import lora
from surefoot.recipes.job import Job, Outcome
from surefoot.recipes.lm import chat, corpora, loading, writing
from surefoot.recipes.lm.models import (
    build_config,
    build_model,
    build_tokenizer,
    loss_fn,
    most_tokens,
    weights_folder,
)
from surefoot.recipes.lm.settings import Settings
from surefoot.recipes.lm.tokens import Tokenizer
from surefoot.recipes.warm import Source, inherit

_INHERITED = (
    *("objective", "model", "architecture", "tokenizer"),
    *("width", "layers", "heads", "embedding_width"),
)
"""The settings that give the weights of `init_from` their shapes and their meaning."""


def train(job: Job[Settings]) -> Outcome:
    source = Source.of(job)
    theirs = source.extra("lm") if source else {}
    if not (job.settings.model or job.settings.architecture):
        job = inherit(job, theirs.get("settings", {}), _INHERITED)
    settings = job.settings

    folders = corpora.find(job.data, settings.mix)
    others: list[Path | str] = [corpora.tokenizer_folder(folders)] if folders else []
    others += [job.folder()] if job.stored else [source.path] if source and theirs else []
    tokenizer = build_tokenizer(settings, *others)
    if source and theirs.get("tokenizer_hash", tokenizer.hash) != tokenizer.hash:
        source.refuse_loss("was trained with another tokenizer, so its embeddings do not fit")
    config = build_config(settings, tokenizer)
    if folders:
        loaded = loading.Loaded(corpora.load(folders, tokenizer, settings))
    else:
        given = "context" in settings.model_fields_set
        loaded = loading.load(job, tokenizer, settings.context if given else most_tokens(config))
    text, fitting = loaded.data, job.fit_options()
    if loaded.layout:
        fitting |= {"collate_fn": chat.collate, "lengths": text.train.lengths}
        longest = max(max(part.lengths) for part in (text.train, text.valid, text.test) if part)
        settings = settings.model_copy(update={"context": max(settings.context, longest)})
        job = replace(job, settings=settings)

    trainer = _trainer(job, source, tokenizer, config, loaded)
    result = trainer.fit(text.train, text.valid, **fitting)

    # A swarm's peer can be handed its last step by the others, before it has validated.
    loss = result.metrics.get("valid/loss") or trainer.evaluate(text.valid)["loss"]
    lines = [f"Validation loss after {result.step:,} steps: {_described(loss)}"]
    if text.test is not None:
        lines.append(f"Test loss: {_described(trainer.evaluate(text.test)['loss'])}")
    if settings.objective == "causal":
        sample = _continued(trainer, tokenizer, settings, text.held_out, loaded.layout)
    else:
        sample = _filled(trainer, tokenizer, settings, text.held_out)
    return Outcome("\n".join([*lines, "", sample]))


def _trainer(
    job: Job[Settings],
    source: Source | None,
    tokenizer: Tokenizer,
    config: Any,
    loaded: loading.Loaded,
) -> surefoot.Trainer:
    settings = job.settings
    from_config = bool(settings.architecture) or settings.sharded

    def build() -> nn.Module:
        model = build_model(settings, tokenizer.size, config if from_config else None)
        if source and not settings.sharded:
            source.load_into(model)
        return lora.adapted(model, settings.lora, new=not job.stored)

    first_weights: Any = None
    if settings.sharded and source:
        adapted = source.extra("lm").get("settings", {}).get("lora", {}).get("rank")
        first_weights = source.weights if adapted else source.path
    elif settings.sharded and settings.model and not job.stored:
        first_weights = weights_folder(settings.model)

    # Bytes, and a model's own tokenizer, follow from settings that are compared already.
    chosen = tokenizer.pretrained is not None and (settings.tokenizer or not settings.model)
    known = {"tokenizer_hash": tokenizer.hash}
    options = job.trainer_options(
        data=loaded.data.digest,
        config=settings.config() | (known if chosen else {}),
        extra=known
        | ({"layout": loaded.layout.style} if loaded.layout else {})
        | {"model_config": config and json.loads(config.to_json_string(use_diff=False))},
        best="min:loss",
        callbacks=loaded.callbacks,
    )
    return surefoot.Trainer(
        job.folder(),
        build,
        loss_fn,
        init_from=first_weights,
        tokenizer=tokenizer.pretrained,
        **options,
    )


def _described(loss: float) -> str:
    return f"{loss:.3f} (perplexity {math.exp(min(loss, 100)):,.1f})"


def _continued(
    trainer: surefoot.Trainer,
    tokenizer: Tokenizer,
    settings: Settings,
    held_out: list[int],
    layout: chat.Layout | None,
) -> str:
    if settings.prompt is None:
        prompt = held_out
    elif layout:
        prompt = layout.encode([{"role": "user", "content": settings.prompt}])
    else:
        prompt = tokenizer.encode(settings.prompt).tolist()

    def write(model: nn.Module, batch: Tensor) -> list[str]:
        drawn = writing.continuation(
            model,
            batch[0],
            settings.sample_tokens,
            context=settings.context,
            temperature=writing.TEMPERATURE,
            seed=settings.seed,
            ends=layout.ends if layout else (),
        )
        return [tokenizer.decode(prompt + drawn)]

    return (
        "Sample:\n"
        + trainer.predict(
            [torch.tensor(prompt or [tokenizer.start])], write, collate_fn=torch.stack
        )[0]
    )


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
