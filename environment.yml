name: fslkit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.11
  - filelock>=3.12
  - huggingface_hub>=0.20
  - imageio-ffmpeg>=0.5
  - ipykernel>=6.17
  - jinja2>=3.1
  - jupyterlab>=4
  - matplotlib-base>=3.8
  - nbconvert-core>=7.14
  - numpy>=1.26
  - pandas>=2.2
  - papermill>=2.6
  - pillow>=10.1
  - platformdirs>=3
  - pytorch>=2.6
  - scikit-learn>=1.6
  - scipy>=1.11
  - timm>=1.0
  - torchvision>=0.21
  - tqdm>=4.66
  - pip
  - pip:
      - --editable .
