site_name: rnn_jax
hooks: [docs/site.py]
watch: [README.md, rnn_jax]
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            show_labels: false
            show_signature_annotations: true
            filters:
              - "!^_"
              - "^__call__$"
              - "!^(run_sequence|checked_input|checked_table|on_own_batch|clips_selectively|add_validation)$"
              - "!^(for_text|for_starts|load|restore|part|params_for|diagnose_on|tested)$"

nav:
  - Home: README.md
  - Using it:
      - docs/getting-started.md
      - docs/library.md
      - docs/writing-a-cell.md
      - docs/loops.md
      - docs/coming-from.md
      - docs/training.md
      - docs/choosing.md
      - docs/troubleshooting.md
      - docs/dynamics.md
      - docs/accelerators.md
      - docs/examples.md
  - Commands:
      - docs/command-line.md
      - docs/forecasting.md
      - docs/tables.md
      - docs/run-folder.md
  - Reference:
      - docs/reference/engine.md
      - docs/reference/cells.md
      - docs/reference/models.md
      - docs/reference/training.md
      - docs/reference/diagnostics.md
      - docs/reference/data.md
  - Measurements:
      - docs/benchmarks.md
      - benchmarks/results/README.md
      - benchmarks/results/forecasts.md
      - docs/experiments.md
      - docs/experiments/gradients.md
      - docs/experiments/cells.md
      - docs/experiments/training.md
      - docs/experiments/published.md
      - docs/experiments/diagnosis.md
  - Inside:
      - docs/architecture.md
      - docs/compiler.md
      - docs/backward-passes.md
      - CHANGELOG.md
