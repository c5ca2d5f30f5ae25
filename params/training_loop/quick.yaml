# A first look: one worker, and two changes of the step.
workers: [0, 1]
prefetch: null
changes: [fused_optimizer, allocator]
seconds: 0.15
