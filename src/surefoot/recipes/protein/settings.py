"""Settings of the protein recipe."""

from string import Formatter
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from surefoot.recipes.settings import CommonSettings, Lora, Named, Section

SCRATCH = "scratch"
_METRIC_NAMES = ("accuracy", "auc", "spearman", "pearson", "r2", "rmse", "loss")


class Scratch(Section):
    """The small ESM that model=scratch builds."""

    layers: PositiveInt = 2
    """Transformer blocks."""
    width: PositiveInt = 64
    """The size of a token's vector."""
    heads: PositiveInt = 4
    """Attention heads."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of activations dropped in training."""
    structure: bool = False
    """Use SaProt's tokens, which pair each residue with a structure letter."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"Make width={self.width} a multiple of heads={self.heads}.")
        return self


class Settings(CommonSettings):
    """Fine-tune a protein language model, or train a small one from scratch."""

    MAY_CHANGE: ClassVar[frozenset[str]] = CommonSettings.MAY_CHANGE | {"best_file", "info"}

    model: str = "facebook/esm2_t6_8M_UR50D"
    """An ESM-2 or SaProt model, by name or folder; or scratch (then epochs=10 lr=0.001)."""
    task: Literal["auto", "classification", "regression", "per-residue"] = "auto"
    """auto: per-residue if labels are as long as their sequences; regression for measurements."""
    pooling: Literal["max", "mean", "first", "residues"] = "max"
    """What the head reads, unless it is loaded. residues is the mean without start and end."""
    freeze_backbone: bool = False
    """Train only the head."""
    lora: Lora = Lora()
    max_length: PositiveInt = 1022
    """Longer sequences are cut to this many residues."""
    best: str | None = None
    """What picks the best checkpoint, such as min:rmse. Default: accuracy or spearman."""
    best_file: str | None = None
    """Also write the best weights here, as fp32: best-{epoch}-{loss:.3f}.safetensors."""
    info: dict[str, str] = Field(default={})
    """Your own notes, kept with the run and in best_file: info.assay=binding."""
    sequence_column: str | int | None = None
    """The column of sequences, by name or position from 1."""
    label_column: str | int | None = None
    """The column of labels, or their key in FASTA headers. Several: a,b or assay_*."""
    wild_type: str | None = None
    """The sequence, or its FASTA file, that a column of mutations such as A12C:D30E refers to."""
    wild_type_start: int = 1
    """The position that the mutations give to the wild type's first residue."""
    structure_column: str | int | None = None
    """The column of Foldseek letters, for a structure-aware model."""
    scratch: Scratch = Scratch()

    epochs: PositiveInt | None = 2
    lr: PositiveFloat = 3e-4
    optimizer: Named = Field(default={"name": "AdamW", "betas": [0.9, 0.98], "weight_decay": 0.01})
    scheduler: Named | None = Field(default={"name": "cosine", "warmup": "5%"})
    clip_norm: PositiveFloat | None = 1.0
    keep_best: PositiveInt = 1
    save_every: PositiveInt | str = "1min"

    @model_validator(mode="before")
    @classmethod
    def _scratch_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("model") != SCRATCH:
            return given
        length = {} if given.get("steps") or given.get("epochs") else {"epochs": 10}
        return {"lr": 1e-3, **given, **length}

    @field_validator("best")
    @classmethod
    def _check_best(cls, best: str | None) -> str | None:
        mode, _, metric = (best or "min:loss").partition(":")
        if mode not in ("min", "max") or metric not in _METRIC_NAMES:
            raise ValueError(f"write min: or max: and one of {', '.join(_METRIC_NAMES)}.")
        return best

    @field_validator("best_file")
    @classmethod
    def _check_best_file(cls, name: str | None) -> str | None:
        if name is None:
            return None
        sample = {"epoch": 1, "step": 1} | dict.fromkeys(_METRIC_NAMES, 0.5)
        # Only bare names: str.format would also follow attributes and indices.
        if not fields_in(name) <= set(sample):
            raise ValueError(f"its fields may be {', '.join(sample)}.")
        filled = name.format(**sample)
        if "/" in filled or "\\" in filled or not filled.endswith(".safetensors"):
            raise ValueError("give a file's name, with no folder, that ends in .safetensors.")
        return name

    @model_validator(mode="after")
    def _check_scratch(self) -> Self:
        if self.model != SCRATCH and self.scratch != Scratch():
            raise ValueError("The scratch settings size a new model. Add model=scratch.")
        if self.lora.rank and self.freeze_backbone:
            raise ValueError("lora trains updates to the backbone. Drop it or freeze_backbone.")
        return self


def fields_in(template: str) -> set[str]:
    return {field for _, field, _, _ in Formatter().parse(template) if field is not None}
