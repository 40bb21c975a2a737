"""Utterances as a data set, and their batches."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from surefoot.recipes.speech.lists import Utterance
from surefoot.recipes.speech.text import Alphabet

Sample = tuple[Tensor, Tensor, str]


class Family(Protocol):
    """What differs between the Conformer and wav2vec2."""

    rate: int
    alphabet: Alphabet

    @property
    def eval_batch_size(self) -> int: ...

    def describe(self) -> dict:
        """JSON from which `predict` rebuilds this."""

    def prepare(self, wave: Tensor, *, training: bool) -> Tensor:
        """The encoder's input for one recording."""

    def frames(self, samples: int) -> int:
        """The encoder's outputs for a recording of this length."""

    def encoder(self) -> nn.Module: ...


class Recordings(torch.utils.data.Dataset[Sample]):
    """Reads audio when it is asked for, so only the list is held in memory."""

    def __init__(
        self, utterances: Sequence[Utterance], family: Family, *, training: bool = False
    ) -> None:
        self.utterances = utterances
        self.family = family
        self.training = training

    def __len__(self) -> int:
        return len(self.utterances)

    def __getitem__(self, index: int) -> Sample:
        utterance, family = self.utterances[index], self.family
        wave = torch.from_numpy(utterance.clip.load(family.rate))
        text = torch.tensor(family.alphabet.encode(utterance.text), dtype=torch.long)
        return family.prepare(wave, training=self.training), text, utterance.text


def collate(samples: list[Sample]) -> dict[str, Any]:
    """The arguments of `Recogniser.forward`."""
    speech, text, references = (list(column) for column in zip(*samples, strict=True))
    return {
        "speech": pad_sequence(speech, batch_first=True),
        "speech_lengths": torch.tensor([len(each) for each in speech]),
        "text": pad_sequence(text, batch_first=True),
        "text_lengths": torch.tensor([len(each) for each in text]),
        "references": references,
    }
