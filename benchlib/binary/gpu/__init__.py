"""The XNOR product on CUDA. docs/binary.md says which parts have run on a GPU."""
