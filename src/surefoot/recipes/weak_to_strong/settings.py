"""Settings of the weak-to-strong recipe."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from surefoot.recipes.settings import CommonSettings, Named, Section, as_list
from surefoot.recipes.weak_to_strong.presets import preset

LossName = Literal["cross-entropy", "product", "confidence"]
Role = Literal["weak", "strong"]


class Model(Section):
    """One of the two models. What is unset comes from the common settings, then its preset."""

    model: str
    """A Hugging Face causal or encoder model, by name or folder."""
    lr: PositiveFloat | None = None
    """Its learning rate."""
    optimizer: Named | None = None
    """Its optimizer, such as Adam or Adafactor."""
    eval_batch_size: PositiveInt | None = None
    """Its batch size in evaluation and labelling."""
    activation_checkpointing: bool | None = None
    """Recompute its activations in the backward pass."""
    strategy: Named | None = None
    """fsdp splits it over the processes."""
    load: dict[str, Any] | None = None
    """More arguments for from_pretrained, such as load.revision=main."""
    pooling: Literal["auto", "last", "mean", "first"] = "auto"
    """What the head reads. auto: a causal model's last real token, an encoder's mean."""
    init_from: str | None = None
    """Start from the matching weights of this run folder or checkpoint."""


class Confidence(Section):
    """The confidence loss."""

    weight: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The share of the target that is the student's own hardened prediction."""
    warmup: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The share of training over which that weight rises."""
    ramp: Literal["full", "original"] = "full"
    """original rises only to weight x warmup, and then jumps."""


class Settings(CommonSettings):
    """Train a weak model, a strong one on its labels, and the strong one on true labels."""

    MAY_CHANGE: ClassVar[frozenset[str]] = CommonSettings.MAY_CHANGE | {"transfer_epochs"}

    weak: Model = Model(model="google/bert_uncased_L-2_H-128_A-2")
    strong: Model = Model(model="intfloat/e5-small-v2")
    losses: Annotated[tuple[LossName, ...], BeforeValidator(as_list)] = ("cross-entropy",)
    """A student is trained with each: cross-entropy, product, confidence."""
    confidence: Confidence = Confidence()
    transfer_epochs: PositiveInt | None = None
    """Epochs for each student. By default, as long as the weak model and the ceiling."""
    linear_probe: bool = False
    """Freeze both backbones, compute their features once, and train only the heads."""
    weak_share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """The share of the training rows that the weak model learns from. It labels the rest."""
    dropout: bool = False
    """Use the models' dropout in training."""
    max_length: Annotated[int, Field(ge=3)] = 1024
    """Longer texts are cut to this many tokens, or to the model's own limit."""
    results: Literal["jsonl", "parquet"] = "jsonl"
    """The format of the per-example results."""
    text_column: str | int | None = None
    """The column of texts, by name or position from 1."""
    label_column: str | int | None = None
    """The column of true labels."""

    epochs: PositiveInt | None = 2
    lr: PositiveFloat | None = None  # type: ignore[assignment]
    """The peak learning rate of both models. Default: each one's preset."""
    optimizer: Named = Field(default={"name": "Adam"})
    scheduler: Named | None = Field(default={"name": "cosine"})
    init_from: str | None = None
    """Not here: each model has its own, weak.init_from and strong.init_from."""
    keep: PositiveInt = 2
    save_every: PositiveInt | str = "1min"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.losses or len(set(self.losses)) < len(self.losses):
            raise ValueError("Name at least one loss, and each only once: losses=product.")
        if self.patience or (self.scheduler or {}).get("name") == "plateau":
            raise ValueError(
                "patience and scheduler=plateau would let the true labels of the validation set "
                "steer the students. Leave them out."
            )
        if self.init_from:
            raise ValueError("There are two models. Give weak.init_from or strong.init_from.")
        for role, model in (("weak", self.weak), ("strong", self.strong)):
            if "lr" in (model.optimizer or {}):
                raise ValueError(f"Give the learning rate as {role}.lr.")
            if "token" in (model.load or {}):
                raise ValueError(f"{role}.load is stored with the run. Set HF_TOKEN instead.")
            if self.linear_probe and model.init_from:
                raise ValueError(f"{role}.init_from is for fine-tuning. Drop it or linear_probe.")
        return self

    def resolved(self, role: Role) -> Model:
        """A model's settings with none left unset."""
        own = getattr(self, role).model_dump(exclude_none=True)
        values = preset(own["model"], linear_probe=self.linear_probe)
        for name in values.keys() & self.model_fields_set:
            if getattr(self, name) is not None:
                values[name] = getattr(self, name)
        return Model.model_validate(values | own)
