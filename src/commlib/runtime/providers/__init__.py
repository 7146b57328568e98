"""Where a job's workers come from. `commlib.ray` and `commlib.spark` have providers too."""
