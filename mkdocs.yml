site_name: starreach
site_description: Sound robustness proofs for sequence and audio classifiers
# So that the built site also opens from a folder, with no server and no network.
use_directory_urls: false
exclude_docs: /site/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

hooks: [docs/site/pages.py]

plugins:
  - search
  - mkdocstrings:
      custom_templates: docs/site/templates
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            docstring_options: {warnings: false}
            docstring_section_style: list
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - User's guide:
      - tutorial.md
      - signing-off.md
      - tflite.md
      - sensors.md
      - unknown.md
  - Reference:
      - Command line: cli.md
      - Python:
          - Names and options: api.md
          - reference/verifying.md
          - reference/perturbations.md
          - reference/models.md
          - reference/data.md
          - reference/results.md
          - reference/stars.md
      - stars.md
      - nnv.md
      - models.md
      - data.md
      - perturbations.md
      - audio.md
      - goals.md
      - recordings.md
      - results.md
      - plans.md
      - plots.md
      - Guarantees: guarantees.md
      - training.md
      - vnnlib.md
      - Reproducing the papers:
          - reproduction.md
          - FMAS: reproduction/fmas.md
          - DAC: reproduction/dac.md
      - benchmarks.md
      - changelog.md
  - Theory:
      - architecture.md
      - lowering.md
      - star-methods.md
      - Relaxations: relaxations.md
      - Few parameters: parameters.md
      - The mesh domain: mesh.md
      - Enumeration and finite sets: enumeration.md
      - Shares and probabilities: probability.md
      - Convolutions and slopes: convolutions.md
      - Norm balls and budgets: norms.md
      - Attention: attention.md
      - Two runs, and uncertain weights: differences.md
      - vnnlib-methods.md
      - training-methods.md
      - rounding.md
      - Soundness campaigns: soundness.md
