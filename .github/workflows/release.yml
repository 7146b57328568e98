# Builds and tests the wheels. For a release's tag, it attaches them to the release on GitHub.
name: release

on:
  pull_request:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: release-${{ github.ref }}
  cancel-in-progress: ${{ github.ref_type != 'tag' }}

defaults:
  run:
    shell: bash

jobs:
  plan:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    outputs:
      platforms: ${{ steps.plan.outputs.platforms }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - id: plan
        run: python3 -m tools.release plan | tee -a "$GITHUB_OUTPUT"

  # Each platform builds and attaches by itself, so none waits for another's jobs or runners.
  wheels:
    needs: plan
    name: ${{ matrix.platform }}
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.platforms) }}
    permissions:
      contents: write # only the job that attaches keeps this
    uses: ./.github/workflows/platform-wheels.yml
    with:
      platform: ${{ matrix.platform }}
      runner: ${{ matrix.runner }}
      experimental: ${{ matrix.experimental }}
