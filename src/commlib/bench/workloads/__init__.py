"""What `commlib bench` can measure. Each subclasses `harness.Workload`."""
