"""Speech recognition with CTC: a small Conformer from scratch, or a pretrained wav2vec2."""
