"""Settings of the molecule recipe."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from surefoot.recipes.settings import CommonSettings, Named

# The settings that give each part's weights their shapes and their meaning.
ENCODER = ("width", "layers", "heads", "max_tokens", "canonical")
DECODER = ("mode", "latent")


class Settings(CommonSettings):
    """An encoder-decoder on SMILES strings, or its encoder fine-tuned on a property."""

    smiles_column: str | int | None = None
    """The column of SMILES, by name or by position from 1."""
    label_column: str | int | None = None
    """Learn this column, or several (a,b or NR-*), and do not pre-train: epochs=10 lr=0.0005."""
    split_by: Literal["input", "row", "scaffold"] = "input"  # type: ignore[assignment]
    """A random split keeps together the rows of one molecule (input), or of one Murcko scaffold."""
    task: Literal["auto", "classification", "regression"] = "auto"
    """auto is regression if the labels have fractions or over 20 numeric values."""
    mode: Literal["two-phase", "direct"] = "two-phase"
    """two-phase trains the encoder, then the decoder, in each epoch; direct trains both at once."""
    decoder_share: Annotated[float, Field(gt=0, lt=1)] = 0.4
    """The last share of each epoch, in which the decoder trains. Two-phase mode only."""
    decoder_lr: PositiveFloat = 1e-3
    """The decoder's peak learning rate. Two-phase mode only."""
    latent: PositiveInt | None = 512
    """The size of the decoder's linear bottleneck; none is SMI-TED's. Two-phase mode only."""
    mask_share: Annotated[float, Field(gt=0, le=1)] = 0.15
    """The share of tokens chosen for the masked-token loss."""
    max_tokens: Annotated[int, Field(ge=3)] = 202
    """The longest molecule, with its start and end tokens. Longer ones are truncated."""
    canonical: bool = True
    """Rewrite each molecule in RDKit's canonical form."""
    width: PositiveInt = 96
    """The size of the token embeddings, and of the molecule's."""
    layers: PositiveInt = 3
    """The encoder's blocks."""
    heads: PositiveInt = 4
    """The encoder's attention heads."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The encoder's dropout."""

    epochs: PositiveInt | None = 4
    lr: PositiveFloat = 3e-3
    scheduler: Named | None = Field(default={"name": "cosine", "warmup": "5%", "floor": 0.1})
    clip_norm: PositiveFloat | None = 1.0

    @model_validator(mode="before")
    @classmethod
    def _fine_tuning_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("label_column") is None:
            return given
        length = {} if given.get("steps") or given.get("epochs") else {"epochs": 10}
        return {"lr": 5e-4, **given, **length}

    @model_validator(mode="after")
    def _check(self) -> Self:
        # Rotary positions turn each head's numbers in pairs.
        if self.width % (2 * self.heads):
            raise ValueError(f"width={self.width} must be a multiple of twice heads={self.heads}.")
        if self.task != "auto" and self.label_column is None:
            raise ValueError(f"task={self.task} needs labels. Name them with label_column=NAME.")
        return self
