"""Live objects to a tree of tensors and JSON, and back; comparing two states."""
