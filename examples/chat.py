"""Fine-tune a chat model with TRL's SFTTrainer and LoRA. Kill it, and run it again.

python examples/chat.py runs/chat chats.jsonl

Each line of the file is a chat: {"messages": [{"role": "user", "content": "..."}, ...]}
"""

import argparse

import torch
from datasets import load_dataset
from peft import AutoPeftModelForCausalLM, LoraConfig
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

from surefoot.integrations.transformers import resumable

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out")
parser.add_argument("chats")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--lr", type=float, default=5e-4)
parser.add_argument("--batch-size", type=int, default=4)
args = parser.parse_args()

chats = load_dataset("json", data_files=args.chats, split="train")
torch.manual_seed(0)  # for the adapter's first weights
trainer = resumable(SFTTrainer)(
    args.model,
    SFTConfig(
        args.out,
        max_steps=args.steps,
        learning_rate=args.lr,
        per_device_train_batch_size=args.batch_size,
        max_length=512,
        bf16=torch.cuda.is_available(),
        activation_checkpointing=False,
        save_strategy="no",
        report_to="none",
    ),
    train_dataset=chats,
    peft_config=LoraConfig(
        r=8, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM"
    ),
    save_every="1min",
)
trainer.train()
trainer.save_model()

# What was saved answers the first chat's last question.
model = AutoPeftModelForCausalLM.from_pretrained(args.out)
tokenizer = AutoTokenizer.from_pretrained(args.out)
prompt = tokenizer.apply_chat_template(
    chats[0]["messages"][:-1], add_generation_prompt=True, return_tensors="pt"
)
answer = model.generate(**prompt, max_new_tokens=32, do_sample=False)
print(tokenizer.decode(answer[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))
