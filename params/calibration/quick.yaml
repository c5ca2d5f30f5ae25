# A glimpse: two workloads on one thread, and too few trials for a rate to mean much.
workloads: [compute, model]
percents: [0, 5]
repeats: 1
threads: 1
