site_name: fatbench
site_description: A benchmark harness for fast adversarial training
site_dir: build/site
use_directory_urls: false # so that the site can be read from a disk
hooks: [docs/site_files.py]

theme:
  name: readthedocs
  highlightjs: false # it would be fetched from elsewhere
extra_css: [docs/site.css]

markdown_extensions:
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            show_root_heading: true
            show_signature_annotations: true
            docstring_section_style: list
            show_source: false
            filters: ["!^_"]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

not_in_nav: |
  /results/
  /tests/

nav:
  - Home: README.md
  - Tutorial: docs/tutorial.md
  - Results: docs/results.md
  - Train:
      - docs/running.md
      - docs/methods.md
      - docs/protocols.md
      - docs/tuning.md
      - docs/data-and-models.md
      - docs/plugins.md
      - docs/slurm.md
      - docs/doctor.md
  - Score:
      - docs/scoring.md
      - docs/checkpoints.md
      - docs/analyses.md
  - Publish:
      - docs/tables.md
      - docs/paper.md
  - Look up:
      - docs/api.md
      - docs/performance.md
      - docs/records.md
      - docs/glossary.md
      - CHANGELOG.md
  - Contribute:
      - CONTRIBUTING.md
      - docs/architecture.md
      - docs/development.md
