# The template as it comes: a short and a long vector.
n: [1000, 1000000]
