"""Classification and regression on protein sequences, with ESM-2 or SaProt."""
