site_name: convfy
site_description: Train models for the discrete loss that they are judged by.
strict: true
validation: { omitted_files: warn, anchors: warn, unrecognized_links: warn }
hooks: [tools/site_hooks.py]
watch: [src, README.md, CHANGELOG.md, CONTRIBUTING.md]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: ["tools/site_hooks.py:Docstrings"]
            docstring_options: { warn_missing_types: false }
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_source: false
            filters:
              - "!^_"
              - "^__call__$"

nav:
  - Start: index.md
  - Choosing: choosing.md
  - Guides:
      - Tasks: tasks.md
      - Decisions and budgets: metrics.md
      - The loss: loss.md
      - scikit-learn: sklearn.md
      - Boosting: boosting.md
      - PyTorch: torch.md
      - The layer and export: layer.md
      - Hugging Face: hugging-face.md
      - GPU: gpu.md
      - JAX: jax.md
      - Compare and predict: compare.md
      - ONNX: onnx.md
      - Your own task: extending.md
  - Evidence:
      - Wrong labels: noisy-labels.md
      - Fine-tuning: fine-tuning.md
      - Tables: results.md
      - Speed: speed.md
      - Data: data.md
      - Theory: theory.md
  - API:
      - convfy: api/convfy.md
      - tasks: api/tasks.md
      - metrics: api/metrics.md
      - torch, transformers: api/torch.md
      - jax: api/jax.md
      - sklearn: api/sklearn.md
      - lightgbm, xgboost: api/boosting.md
      - compare: api/compare.md
      - onnx: api/onnx.md
      - plots: api/plots.md
      - entropies, domains, testing: api/extending.md
  - Project:
      - Contributing: CONTRIBUTING.md
      - Architecture: architecture.md
      - The CPU runtime: cpu-runtime.md
      - Changelog: CHANGELOG.md
