# 102 trials for each load and slowdown.
repeats: 34
