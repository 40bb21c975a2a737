"""DeepSpeed's ZeRO, stages 1 to 3, which keeps the weights and moments in flat partitions."""
