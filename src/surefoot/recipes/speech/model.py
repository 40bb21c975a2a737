"""A CTC recogniser in FunASR's style: `model(**batch)` gives (loss, stats, weight)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surefoot.recipes.speech.text import Alphabet, character_errors, word_errors


class Recogniser(nn.Module):
    """Puts CTC on an `encoder` that maps (speech, lengths) to (logits, frames of each)."""

    def __init__(self, encoder: nn.Module, alphabet: Alphabet) -> None:
        super().__init__()
        self.encoder = encoder
        self.alphabet = alphabet

    def forward(
        self,
        speech: Tensor,
        speech_lengths: Tensor,
        text: Tensor,
        text_lengths: Tensor,
        references: list[str],
    ) -> tuple[Tensor, dict[str, Any], int]:
        logits, frames = self.encoder(speech, speech_lengths)
        # torch has no deterministic GPU kernel for the gradient of CTC, and would raise.
        device = "cpu" if torch.are_deterministic_algorithms_enabled() else logits.device
        loss = F.ctc_loss(
            logits.float().log_softmax(dim=-1).transpose(0, 1).to(device),
            text.to(device),
            frames.to(device),
            text_lengths.to(device),
            blank=self.alphabet.blank,
            # A held-out clip may be too short for its transcript. It still counts in the WER.
            zero_infinity=True,
        ).to(logits.device)
        stats: dict[str, Any] = {"wer": None, "cer": None}
        if not self.training:
            hypotheses = self._decode(logits, frames)
            stats["wer"] = _rate(*word_errors(references, hypotheses))
            stats["cer"] = _rate(*character_errors(references, hypotheses))
        return loss, stats, len(references)

    def transcribe(self, speech: Tensor, speech_lengths: Tensor) -> list[str]:
        return self._decode(*self.encoder(speech, speech_lengths))

    def _decode(self, logits: Tensor, frames: Tensor) -> list[str]:
        paths = zip(logits.argmax(dim=-1).tolist(), frames.tolist(), strict=True)
        return [self.alphabet.decode(path[:length]) for path, length in paths]


def _rate(errors: int, total: int) -> tuple[float, int]:
    """With its own weight, so that the average over batches is all errors over all words."""
    return errors / total, total
