"""The memory tier: copies of the newest steps that outlive a process, and not its supervisor."""
