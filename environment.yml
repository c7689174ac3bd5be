# In a checkout: conda env create -f environment.yml && conda activate adapterbook
name: adapterbook
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[book,diffusion,dev]
