"""Settings of the speech recipe."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from surefoot.recipes.settings import Named, ScratchOrPretrained, Section


class Augment(Section):
    """SpecAugment, for the model trained from scratch."""

    frequency_masks: NonNegativeInt = 2
    """Bands of mel bins hidden in each training recording."""
    frequency_share: Annotated[float, Field(ge=0, le=1)] = 0.15
    """The widest band, as a share of the bins."""
    time_masks: NonNegativeInt = 2
    """Stretches of time hidden in each training recording."""
    time_share: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The longest stretch, as a share of the recording."""


class Settings(ScratchOrPretrained):
    """Speech recognition with CTC."""

    FROM_SCRATCH = ("width", "layers", "heads", "dropout", "mel_bins", "sample_rate", "augment")

    source_column: str | int | None = None
    """The column of audio paths, by name or by position from 1."""
    target_column: str | int | None = None
    """The column of transcripts, by name or by position from 1."""
    model: str | None = None
    """A wav2vec2 model's name or folder, to fine-tune. Without one, a Conformer from scratch."""
    width: PositiveInt = 96
    """The Conformer's width."""
    layers: PositiveInt = 3
    """The Conformer's blocks."""
    heads: PositiveInt = 4
    """The Conformer's attention heads."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The Conformer's dropout."""
    mel_bins: PositiveInt = 40
    """Log-mel features in each 10 ms frame."""
    sample_rate: Annotated[int, Field(ge=4000)] | None = None
    """The Conformer's sample rate. By default the data's, up to 16000."""
    augment: Augment = Augment()
    lowercase: bool = True
    """Train and score on lower-case transcripts."""
    max_seconds: PositiveFloat = 30.0
    """Longer recordings are left out of training, with a count."""
    batch_seconds: PositiveFloat | None = None
    """Padded audio in one step. By default, that of 16 recordings of the mean length."""
    batch_size: PositiveInt = 16
    """Recordings in one step. Giving it turns off batches by total length."""

    epochs: PositiveInt | None = 30
    lr: PositiveFloat = 2e-3
    """The peak learning rate. With a pretrained model the default is 5e-5."""
    scheduler: Named | None = Field(default={"name": "cosine", "warmup": "5%"})
    clip_norm: PositiveFloat | None = 5.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width={self.width} must be a multiple of heads={self.heads}.")
        return self
