# A glimpse: too few trials for a rate to mean much.
percents: [0, 5]
repeats: 1
