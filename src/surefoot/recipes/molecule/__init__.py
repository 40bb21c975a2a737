"""Pre-training of an encoder-decoder on SMILES strings, after SMI-TED."""
