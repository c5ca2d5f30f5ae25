# What torch's vector kernels are worth: its reductions with them and without.
config: ../reductions/quick.yaml
only: library=torch,layout=contiguous,elements=1000000
environments: [current, ATEN_CPU_CAPABILITY=default]
seconds: 0.1
