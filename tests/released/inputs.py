"""Made-up data for the recipes. It is kept with their folders, which know data by its bytes."""

import json
import random
import wave

import numpy as np
import torch

WORDS = ["[PAD]", "[UNK]", "good", "bad", "a", "the", "film", "plot"]
HERTZ = {"a": 400, "b": 1300, " ": 0}
RATE = 4000


def write_inputs(folder):
    draw = random.Random(0)
    ends = ["O", "Cl", "N", "(=O)O", "Br"]
    peptides = ["".join(draw.choices("ADEGLS", k=4 + i % 5)) + "KK" * (i % 2) for i in range(20)]
    reviews = [
        f"{' '.join(draw.choices(WORDS[4:], k=2 + i % 4))} {WORDS[2 + i % 2]},{i % 2}"
        for i in range(40)
    ]
    files = {
        "text.txt": [" ".join(draw.choices(WORDS[2:], k=8)) for _ in range(10)],
        "prompts.txt": ["the film", "a good plot"],
        "molecules.smi": ["C" * length + end for end in ends for length in range(1, 5)],
        "new.smi": ["CCCCCO", "NCCCl"],
        "peptides.csv": ["sequence,label", *(f"{p},{i % 2}" for i, p in enumerate(peptides))],
        "new.fasta": [">first", "GLADEKK", ">second", "SAGE"],
        "reviews.csv": ["text,label", *reviews],
        "prompts.csv": ["text", "the film good", "a plot bad"],
    }
    folder.mkdir(parents=True)
    for name, lines in files.items():
        (folder / name).write_text("\n".join(lines) + "\n")
    _write_speech(folder / "speech", "train", ["ab", "ba", "a", "b", "aba", "bab", "ab"])
    _write_speech(folder / "speech", "valid", ["ba", "aba"])
    _write_gpt2(folder / "gpt2")


def _write_speech(folder, split, texts):
    """Each letter is a tone. The hiss is there because log-mel features magnify true silence."""
    folder.mkdir(exist_ok=True)
    time, rows = np.arange(RATE // 12) / RATE, []
    for number, text in enumerate(texts):
        sound = np.concatenate([np.sin(2 * np.pi * HERTZ[each] * time) for each in f" {text} "])
        sound += 0.03 * np.random.default_rng(number).normal(size=len(sound))
        key = f"{split}{number}"
        with wave.open(str(folder / f"{key}.wav"), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes((sound * 2**14).astype("<i2").tobytes())
        rows.append(json.dumps({"key": key, "source": f"{key}.wav", "target": text}) + "\n")
    (folder / f"{split}.jsonl").write_text("".join(rows))


def _write_gpt2(folder):
    import tokenizers
    import transformers

    torch.manual_seed(0)
    size = {"n_embd": 4, "n_layer": 1, "n_head": 1, "n_positions": 8, "vocab_size": len(WORDS)}
    config = transformers.GPT2Config(**size, bos_token_id=0, eos_token_id=0, initializer_range=0.3)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    tokenizer.save_pretrained(folder)
