"""`benchlib run`: reads configs, runs their notebooks here or on Slurm, and writes an index."""
