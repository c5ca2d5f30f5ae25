# The template as it comes: three lengths of vector.
n: [100, 10000, 1000000]
