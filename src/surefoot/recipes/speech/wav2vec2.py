"""A pretrained wav2vec2 from Hugging Face, on the raw waveform."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surefoot.errors import SurefootError, need
from surefoot.recipes.pretrained import Pretrained
from surefoot.recipes.speech.text import Alphabet
from surefoot.recipes.warm import extended
from surefoot.toolkit import without_code


@dataclass
class FineTuned:
    """How to feed and build a wav2vec2. Without a `source` it is built with no weights loaded."""

    config: Any
    rate: int
    normalise: bool
    alphabet: Alphabet
    source: Pretrained | None = None
    kept_rows: int = 0
    """How many rows of the output layer are the pretrained model's own."""

    @classmethod
    def fetch(
        cls, name: str, needed: Alphabet, *, lowercase: bool, fixed: bool = False
    ) -> "FineTuned":
        """The model's own outputs, and one more for each `needed` character that they lack.

        A `fixed` alphabet is that of an earlier run, whose weights will be loaded.
        """
        source = Pretrained(name, setting="model", extra="speech")
        config = source.config()
        if config.model_type != "wav2vec2" or config.add_adapter:
            raise SurefootError(
                f"model={name} is not a plain wav2vec2 model. Choose one such as "
                "facebook/wav2vec2-base-960h, or leave model out to train from scratch."
            )
        with source.loading():
            preprocessor = _read_json(source.name, "preprocessor_config.json")
            own = _own_alphabet(source.name, config, lowercase=lowercase)

        alphabet = needed
        if own and not fixed:
            alphabet = Alphabet(extended(own.symbols, needed.symbols), own.blank)
        kept_rows = (
            len(own.symbols) if own and alphabet.symbols[: len(own.symbols)] == own.symbols else 0
        )
        # Each process would drop other layers, and then wait for gradients that never come.
        config.layerdrop = 0.0
        config.vocab_size = len(alphabet.symbols)
        config.pad_token_id = alphabet.blank
        rate = preprocessor.get("sampling_rate", 16000)
        normalise = preprocessor.get("do_normalize", True)
        return cls(config, rate, normalise, alphabet, source, kept_rows)

    @classmethod
    def restore(cls, described: dict) -> "FineTuned":
        config = need("transformers", "speech").Wav2Vec2Config.from_dict(
            without_code(described["config"])
        )
        alphabet = Alphabet(described["symbols"], config.pad_token_id)
        return cls(config, described["rate"], described["normalise"], alphabet)

    def describe(self) -> dict:
        return {
            "rate": self.rate,
            "symbols": self.alphabet.symbols,
            "normalise": self.normalise,
            "config": json.loads(self.config.to_json_string()),
        }

    @property
    def eval_batch_size(self) -> int:
        """The base models normalise over time, padding included, so they are scored unpadded."""
        return 8 if self.config.feat_extract_norm == "layer" else 1

    def prepare(self, wave: Tensor, *, training: bool) -> Tensor:
        return F.layer_norm(wave, wave.shape, eps=1e-7) if self.normalise else wave

    def frames(self, samples: int) -> int:
        return int(_frames(self.config, torch.tensor(samples)))

    def encoder(self) -> nn.Module:
        kind = need("transformers", "speech").Wav2Vec2ForCTC
        if self.source is None:
            return Wav2Vec2(kind(self.config))
        config = copy.deepcopy(self.config)
        config.vocab_size = self.kept_rows or config.vocab_size
        network, missing = self.source.model(
            kind, config=config, ignore_mismatched_sizes=not self.kept_rows
        )
        if not self.kept_rows:
            network.lm_head.reset_parameters()
        elif self.kept_rows < self.config.vocab_size:
            network.lm_head = _grown(network.lm_head, self.config.vocab_size)
            network.config.vocab_size = self.config.vocab_size
        if "wav2vec2.masked_spec_embed" in missing:
            # wav2vec2-base-960h lacks it, and loading leaves whatever was in that memory.
            nn.init.uniform_(network.wav2vec2.masked_spec_embed)
        return Wav2Vec2(network.train())


class Wav2Vec2(nn.Module):
    """The network with its convolutions frozen. It masks its own features while training."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        network.freeze_feature_encoder()
        self.network = network
        # The network raises on input with fewer frames than one of its time masks.
        config = network.config
        self.min_samples = max(1, config.mask_time_length)
        for kernel, stride in zip(config.conv_kernel[::-1], config.conv_stride[::-1], strict=True):
            self.min_samples = (self.min_samples - 1) * stride + kernel

    def forward(self, wave: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        config = self.network.config
        wave = F.pad(wave, (0, max(0, self.min_samples - wave.shape[1])))
        real = None
        if config.feat_extract_norm == "layer":  # the others were pretrained without a mask
            positions = torch.arange(wave.shape[1], device=wave.device)
            real = (positions < lengths.clamp(min=self.min_samples)[:, None]).long()
        return self.network(wave, attention_mask=real).logits, _frames(config, lengths)


@torch.no_grad()
def _grown(head: nn.Linear, outputs: int) -> nn.Linear:
    """A new output starts as the mean of the old ones, so it never outbids the best of them."""
    grown = nn.Linear(head.in_features, outputs)
    for new, old in ((grown.weight, head.weight), (grown.bias, head.bias)):
        new[: len(old)], new[len(old) :] = old, old.mean(dim=0)
    return grown


def _frames(config: Any, samples: Tensor) -> Tensor:
    for kernel, stride in zip(config.conv_kernel, config.conv_stride, strict=True):
        samples = (samples - kernel) // stride + 1
    return samples.clamp(min=1)


def _own_alphabet(name: str, config: Any, *, lowercase: bool) -> Alphabet | None:
    """What the model's output layer writes, if it has one."""
    if "Wav2Vec2ForCTC" not in (config.architectures or ()):
        return None
    symbols = [""] * config.vocab_size
    for token, index in _read_json(name, "vocab.json").items():
        if len(token) == 1 and index != config.pad_token_id and index < len(symbols):
            symbols[index] = " " if token == "|" else token.lower() if lowercase else token
    return Alphabet(symbols, config.pad_token_id) if any(symbols) else None


def _read_json(name: str, file: str) -> dict:
    """One of the model's files, or {} if it has none of that name."""
    find = need("transformers.utils", "speech").cached_file
    path = find(name, file, _raise_exceptions_for_missing_entries=False)
    return json.loads(Path(path).read_bytes()) if path else {}
