"""Code that runs in the measuring processes. It imports no pandas, plotting or Jupyter."""
