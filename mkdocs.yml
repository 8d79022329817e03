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
  - Overview: index.md
  - Basics:
      - guide.md
      - gradients.md
      - fusion.md
      - jit.md
      - numpy.md
  - Large data:
      - dask.md
      - xarray.md
      - recipes.md
  - Ops:
      - linalg.md
      - special.md
      - nn.md
      - training.md
      - signal.md
      - compressed.md
      - random.md
  - Backends:
      - namespace.md
      - coming-from.md
      - systems.md
      - gpu.md
  - The project:
      - performance.md
      - conformance.md
      - architecture.md
      - reference.md
