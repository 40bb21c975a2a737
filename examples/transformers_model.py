"""A transformers model, with its own loss and collator, on a datasets table.

python examples/transformers_model.py runs/gpt [MODEL, such as distilbert/distilgpt2]
"""

import sys
from pydoc_data.topics import topics

import datasets
import transformers

import surefoot

folder, name = sys.argv[1], sys.argv[2] if len(sys.argv) > 2 else None
if name:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
else:
    tokenizer = transformers.ByT5Tokenizer()


def build():
    if name:
        return transformers.AutoModelForCausalLM.from_pretrained(name)
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "bos_token_id": 1, "eos_token_id": 1}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(tokenizer), **sizes))


def loss_fn(model, batch):
    # The model's loss is a mean over predicted tokens, so their number is its weight.
    return surefoot.Loss(model(**batch).loss, weight=(batch["labels"][:, 1:] != -100).sum())


lines = [line for line in topics["types"].splitlines() if len(line) > 20][:144]
table = datasets.Dataset.from_dict(dict(tokenizer(lines, truncation=True, max_length=32)))
table = table.train_test_split(test_size=16, seed=0)

trainer = surefoot.Trainer(
    folder,
    build,
    loss_fn,
    optimizer={"name": "AdamW", "lr": 5e-5 if name else 3e-3},
    scheduler={"name": "linear", "warmup": "10%"},
    batch_size=8,
    micro_batch_size=4,
    clip_norm=1.0,
    best="min:loss",
    config={"model": name},
    seed=0,
)
collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
result = trainer.fit(table["train"], table["test"], epochs=2, collate_fn=collator)
print(f"validation loss {result.metrics['valid/loss']:.3f}")
