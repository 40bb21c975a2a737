"""A causal or masked language model: a small one from scratch, or one from Hugging Face."""
