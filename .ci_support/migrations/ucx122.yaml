# What conda-forge builds openmpi and mpich against, for those whose conda-forge-pinning is older.
# A migration only raises a pin, so a later UCX in the pinning package still wins. A value in
# recipe/conda_build_config.yaml would hold it back.
migrator_ts: 1785789452
__migrator:
  # Or conda-smithy would delete this file, which the pinning package does not have.
  use_local: true
  migration_number: 1
  build_number: 1
  kind: version

rdma_core:
  - '65'
ucx:
  - '1.22'
