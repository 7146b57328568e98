"""`commlib bench`: checks and times commlib beside other libraries.

A `Plan` says where and how long to measure, and a `Workload` what. `runner.run` gives the workload
a `Harness`, which starts the workers of each `Candidate` and calls them. The workload collects
`Results`, and turns them into a `Report`.

To add a peer, write a function that returns its settings, and list it in `peers.PEERS`. To add a
workload, subclass `Workload` in `workloads`. Its ranks run a module of `worker`.
"""
