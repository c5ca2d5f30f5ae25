# Every setting and change.
workers: [0, 1, 2, 4, 8]
memory_budget: 256MiB
seconds: 2
