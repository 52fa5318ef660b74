name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 5 * * 1" # new releases of the dependencies

permissions:
  contents: read

jobs:
  tests:
    name: ${{ matrix.resolution }} dependencies
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { resolution: lowest-direct, python: "3.11", options: "-W ignore::DeprecationWarning", tools: "polars==1.20.0" }
          - { resolution: highest, python: "3.13" }
    env:
      UV_TORCH_BACKEND: cpu
      # Old libraries use deprecated parts of new ones, and scikit-learn 1.6's checks need the flag.
      PYTEST_ADDOPTS: ${{ matrix.options }}
      SCIPY_ARRAY_API: ${{ matrix.resolution == 'lowest-direct' && '1' || '0' }}
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - name: Install the dependencies, and then the tests' tools around them
        run: |
          uv venv --seed --python ${{ matrix.python }}
          uv pip compile pyproject.toml --extra torch --extra jax --extra lightgbm --extra xgboost \
            --extra plots --resolution ${{ matrix.resolution }} --output-file "$RUNNER_TEMP/pins.txt"
          grep -E '^(array-api-compat|jax|lightgbm|matplotlib|narwhals|numba|numpy|openpyxl|pandas|scikit-learn|scipy|skops|threadpoolctl|torch|tqdm|xgboost)==' \
            "$RUNNER_TEMP/pins.txt" > "$RUNNER_TEMP/direct.txt"
          uv pip install --editable . --group test ${{ matrix.tools }} --requirements "$RUNNER_TEMP/direct.txt"
          touch .venv/ready
      - run: make ${{ github.event_name == 'schedule' && 'test-full' || 'test' }}

  other-systems:
    name: quick tests on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    env:
      PYTHONUTF8: "1"
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - if: runner.os == 'macOS'
        run: brew install libomp # LightGBM and XGBoost need it
      - run: |
          python -m pip install "pip>=25.1"
          python -m pip install --editable ".[torch,jax,lightgbm,xgboost,plots]" --group test
      - run: >-
          python -m pytest -q --numprocesses=auto --dist=worksteal
          tests/test_laws.py tests/test_numbers.py tests/tasks tests/solvers tests/sklearn tests/metrics

  wheel:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: uv build
      - run: uvx --from dist/*.whl convfy demo
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  checks:
    name: lint and manual
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint site
      - uses: actions/upload-pages-artifact@v3
        with:
          path: site

  publish:
    name: publish the manual
    if: github.event_name == 'push'
    needs: [tests, checks]
    runs-on: ubuntu-latest
    timeout-minutes: 10
    concurrency: pages
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    steps:
      - id: deployment
        uses: actions/deploy-pages@v4
