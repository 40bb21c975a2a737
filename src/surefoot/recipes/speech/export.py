"""A fine-tuned wav2vec2 in the form that `pipeline("automatic-speech-recognition")` opens."""

import json
import tempfile
from pathlib import Path
from typing import Any

from torch import Tensor

from surefoot.errors import need
from surefoot.recipes.job import trained
from surefoot.recipes.pretrained import load_trained
from surefoot.recipes.speech.model import Recogniser
from surefoot.recipes.speech.settings import Settings
from surefoot.recipes.speech.text import Alphabet
from surefoot.recipes.speech.wav2vec2 import FineTuned

_BLANK = "<pad>"


def publish(folder: str, weights: dict[str, Tensor]) -> tuple[Any, Any]:
    transformers = need("transformers", "speech")
    family = FineTuned.restore(trained(folder, Settings)[1]["family"])
    model = Recogniser(family.encoder(), family.alphabet)
    load_trained(model, weights)
    extractor = transformers.Wav2Vec2FeatureExtractor(
        sampling_rate=family.rate,
        do_normalize=family.normalise,
        return_attention_mask=family.config.feat_extract_norm == "layer",
    )
    processor = transformers.Wav2Vec2Processor(extractor, _tokenizer(transformers, family.alphabet))
    return model.encoder.network, processor


def _tokenizer(transformers: Any, alphabet: Alphabet) -> Any:
    space = "<space>" if "|" in alphabet.symbols else "|"
    tokens = [space if symbol == " " else symbol for symbol in alphabet.symbols]
    # An output that writes nothing is left out: it is then the unknown token, which is the blank.
    ids = {token: index for index, token in enumerate(tokens) if token} | {_BLANK: alphabet.blank}
    with tempfile.TemporaryDirectory() as scratch:
        vocabulary = Path(scratch, "vocab.json")
        vocabulary.write_text(json.dumps(ids))
        return transformers.Wav2Vec2CTCTokenizer(
            str(vocabulary),
            bos_token=None,
            eos_token=None,
            unk_token=_BLANK,
            pad_token=_BLANK,
            word_delimiter_token=space if space in ids else _BLANK,
        )
