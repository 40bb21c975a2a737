"""PEFT LoRA. Checkpoints hold only what trains, and the export is an adapter that PEFT opens.

python examples/lora.py runs/lora [MODEL, such as distilbert/distilgpt2]
"""

import sys
from pathlib import Path

import peft
import torch
import transformers

import surefoot

folder, name = sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else None


def base_model():
    if name:
        return transformers.AutoModelForCausalLM.from_pretrained(name)
    torch.manual_seed(0)  # stands in for pretrained weights: the same at every start
    sizes = {"n_embd": 64, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=256, **sizes))


def build():
    lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.1)
    return peft.get_peft_model(base_model(), lora)


counting = [torch.arange(start, start + 12) for start in range(64)]
trainer = surefoot.Trainer(
    folder,
    build,
    lambda model, tokens: model(input_ids=tokens, labels=tokens).loss,
    optimizer={"name": "AdamW", "lr": 0.01},
    batch_size=8,
    frozen="reference",  # the base is recorded by its hashes, and checked on resume
    seed=0,
)
trainer.fit(counting, epochs=4)

adapter = Path(f"{folder}-adapter")
if not adapter.exists():
    surefoot.export(folder, adapter)
tuned = peft.PeftModel.from_pretrained(base_model(), adapter).eval()
tokens = torch.stack(counting)
print(f"loss as trained {trainer.evaluate(counting)['loss']:.3f}")
print(f"loss as exported {tuned(input_ids=tokens, labels=tokens).loss:.3f}")
