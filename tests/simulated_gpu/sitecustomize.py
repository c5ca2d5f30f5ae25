"""With this folder in PYTHONPATH, every Python process has a simulated GPU behind `torch.cuda`.

The variable SIMULATED_GPU may hold JSON with other values for `timeline.DEFAULTS`.
"""

import simulated_cuda

simulated_cuda.install()
