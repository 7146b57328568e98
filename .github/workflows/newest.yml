# Tests the adapters against each framework's newest release, to find breakage before users do.
name: newest frameworks

on:
  schedule:
    - cron: "41 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  adapters:
    name: ${{ matrix.framework }}
    strategy:
      fail-fast: false
      matrix:
        framework: [pytorch, tensorflow, jax, ray-spark]
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: conda-incubator/setup-miniconda@v4
        with:
          miniforge-version: latest
      # As root, or the tests that make hosts in network namespaces are skipped.
      - env:
          FRAMEWORK: ${{ matrix.framework }}
        run: sudo env "PATH=$PATH" make test-adapters-newest FRAMEWORKS="$FRAMEWORK"
