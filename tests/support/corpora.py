"""A small real tokenizer, documents for it, and corpora that are written without one."""

import json
import random

import numpy as np

from surefoot.data.corpus import CorpusWriter, TokenizerRecord

WORDS = "the quick brown fox jumps over a lazy dog naïve 漢字 , . 42".split(" ")  # noqa: SIM905


def documents(count, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(1, 30))) for _ in range(count)]


def write_jsonl(path, texts, key="text"):
    path.write_text("".join(json.dumps({"id": 1, key: text}) + "\n" for text in texts))
    return path


def make_tokenizer(folder, size=300):
    """Byte-level BPE, saved with a truncation that must not apply to a corpus."""
    import tokenizers
    import transformers

    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size, initial_alphabet=alphabet, special_tokens=["<end>", "<mask>", "<pad>"]
    )
    bpe.train_from_iterator(documents(50), trainer)
    bpe.enable_truncation(5)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token="<end>", mask_token="<mask>", pad_token="<pad>"
    ).save_pretrained(folder)
    return folder


def write_corpus(folder, ids, tokenizer="a", size=2**16):
    record = TokenizerRecord(name=tokenizer, hash=tokenizer, size=size, end_token=0)
    with CorpusWriter(folder, record, {}) as writer:
        writer.append(np.asarray(ids), 1)
        writer.commit([], finished=True)
    return folder
