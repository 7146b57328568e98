# Builds and tests every file in .ci_support/. The maintainer's guide says what is uploaded, and when.
name: build

on:
  pull_request:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  # Each commit of main has a group of its own: the one that is dropped may be the one that uploads.
  group: build-${{ github.ref == 'refs/heads/main' && github.sha || github.ref }}
  cancel-in-progress: ${{ github.ref != 'refs/heads/main' }}

defaults:
  run:
    shell: bash

jobs:
  plan:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    outputs:
      platforms: ${{ steps.plan.outputs.platforms }}
      source: ${{ steps.plan.outputs.source }}
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
          persist-credentials: false
      - id: plan
        env:
          # Empty for a run started by hand on main, which therefore builds the release again.
          BASE: ${{ github.ref != 'refs/heads/main' && 'origin/main' || github.event.before }}
        run: python3 -m tools.release plan --base="$BASE" | tee -a "$GITHUB_OUTPUT"

  # Each platform builds and uploads by itself, so none waits for another's jobs or runners.
  conda:
    needs: plan
    name: ${{ matrix.platform }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.platforms) }}
    uses: ./.github/workflows/platform-conda.yml
    with:
      platform: ${{ matrix.platform }}
      runner: ${{ matrix.runner }}
      experimental: ${{ matrix.experimental }}
      configs: ${{ toJSON(matrix.configs) }}
      source: ${{ needs.plan.outputs.source }}
    # Without this, a called workflow does not get the secrets of its own environment either.
    secrets: inherit
