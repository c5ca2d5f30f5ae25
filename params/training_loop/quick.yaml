# A first look: one worker, and no compiling.
workers: [0, 1]
changes: [fused_optimizer, allocator, checkpointing]
memory_budget: 100MiB
seconds: 0.25
