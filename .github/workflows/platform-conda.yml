# Builds, tests and uploads the conda packages of one platform. build.yml calls it.
name: conda packages of a platform

on:
  workflow_call:
    inputs:
      platform: { type: string, required: true }
      runner: { type: string, required: true }
      experimental: { type: boolean, required: true }
      configs: { type: string, required: true }
      source: { type: string, required: true }

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    name: ${{ matrix.config }}
    strategy:
      fail-fast: false
      matrix:
        config: ${{ fromJSON(inputs.configs) }}
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 180
    continue-on-error: ${{ inputs.experimental }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: conda-incubator/setup-miniconda@v4
        with:
          miniforge-version: latest
      - name: Build and test
        env:
          CONFIG: ${{ matrix.config }}
          SOURCE: ${{ inputs.source }}
        run: |
          options=(--verbose)
          if [[ $SOURCE == release ]]; then options+=(--release); fi
          python3 build-locally.py "${options[@]}" -- "$CONFIG"
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.config }}
          path: build_artifacts/
          if-no-files-found: error
          retention-days: 14

  # An experimental platform uploads the configurations that passed, and any other all or none.
  upload:
    needs: build
    if: github.ref == 'refs/heads/main' && inputs.source == 'release' && vars.CONDA_CHANNEL != ''
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    continue-on-error: ${{ inputs.experimental }}
    # Holds the token. Limited to main, it keeps a branch's own copy of this file from reading it.
    environment: channel
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: conda-incubator/setup-miniconda@v4
        with:
          miniforge-version: latest
      # A folder for each: configurations share file names, and merging would write them at once.
      - uses: actions/download-artifact@v8
        with:
          pattern: ${{ inputs.platform }}_*
          path: build_artifacts
      - name: Publish
        env:
          ANACONDA_API_TOKEN: ${{ secrets.ANACONDA_API_TOKEN }}
          CHANNEL: ${{ vars.CONDA_CHANNEL }}
        run: |
          scripts/environment run feedstock \
            python -m tools.release publish --channel="anaconda:$CHANNEL" build_artifacts
