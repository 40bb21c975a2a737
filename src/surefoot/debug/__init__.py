"""`surefoot drill`, `replay` and `samples`, which observe the real step of a user's command."""
