"""Code that runs in the measuring processes. It imports no pandas, plotting or Jupyter.

Start reading at `commands.Worker`, which is everything that the runner can ask of a worker.
"""
