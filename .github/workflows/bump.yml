# Opens a pull request when there is a new release, or when conda-forge's pins have moved.
name: bump

on:
  schedule:
    - cron: "23 5 * * *"
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions: {}

concurrency: bump

jobs:
  bump:
    # A fork would open the same pull requests against itself.
    if: ${{ !github.event.repository.fork }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      actions: write # to start the pull request's workflows
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v7
        with:
          ref: main
      - uses: conda-incubator/setup-miniconda@v4
        with:
          miniforge-version: latest
      - name: Bump
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          git config user.name 'github-actions[bot]'
          git config user.email '41898282+github-actions[bot]@users.noreply.github.com'
          python3 -m tools.release bump --pull-request
