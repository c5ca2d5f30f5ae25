# micromamba create -f environment.yml && micromamba activate benchlib
# For a GPU, write pytorch-gpu in place of pytorch-cpu.
name: benchlib
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.10
  - pytorch-cpu>=2.4
  - torchvision>=0.19
  - jupyterlab>=4.0
  - papermill>=2.6
  - matplotlib-base>=3.8
  - seaborn-base>=0.13
  - pandas>=2.2
  - beautifulsoup4>=4.12
  - click>=8.1
  - cloudpickle>=3.0
  - filelock>=3.12
  - nbconvert-core>=7.16.5
  - numba>=0.61
  - numpy>=1.26
  - nvidia-ml-py>=12.535
  - psutil>=5.9
  - pydantic>=2.6
  - pyyaml>=6.0
  - scipy>=1.12
  - threadpoolctl>=3.5
  - tqdm>=4.66
  - typing-extensions>=4.8
  - hatchling
  - hypothesis
  - pytest
  - pytest-xdist
  - python-build
  - pip
  - pip:
      - -e .[int8,onnxruntime]
