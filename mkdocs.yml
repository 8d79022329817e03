site_name: portensor
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false
nav:
  - index.md
  - guide.md
  - gradients.md
  - numpy.md
  - fusion.md
  - jit.md
  - dask.md
  - xarray.md
  - recipes.md
  - gpu.md
  - systems.md
  - nn.md
  - training.md
  - special.md
  - linalg.md
  - signal.md
  - compressed.md
  - random.md
  - namespace.md
  - coming-from.md
  - conformance.md
  - performance.md
  - architecture.md
  - reference.md
