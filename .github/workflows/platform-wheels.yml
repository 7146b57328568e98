# Builds, tests and attaches the wheels of one platform. release.yml calls it.
name: wheels of a platform

on:
  workflow_call:
    inputs:
      platform: { type: string, required: true }
      runner: { type: string, required: true }
      experimental: { type: boolean, required: true }

defaults:
  run:
    shell: bash

jobs:
  build:
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 120
    continue-on-error: ${{ inputs.experimental }}
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: conda-incubator/setup-miniconda@v4
        with:
          miniforge-version: latest
      # As root, or the tests that make hosts in network namespaces are skipped.
      - run: sudo env "PATH=$PATH" make wheels test-wheels
      - uses: actions/upload-artifact@v7
        with:
          name: wheels-${{ inputs.platform }}
          path: dist/wheels/
          if-no-files-found: error
          retention-days: 14

  attach:
    needs: build
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    continue-on-error: ${{ inputs.experimental }}
    permissions:
      contents: write
    # The first platform makes the release, and attaches the pure wheel that all of them build.
    concurrency: attach-${{ github.ref }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v8
        with:
          name: wheels-${{ inputs.platform }}
          path: dist/wheels
      - name: Attach
        env:
          GH_TOKEN: ${{ github.token }}
        run: python3 -m tools.release attach "$GITHUB_REF_NAME" dist/wheels
