"""The training engine: collectives that match by name, for the frameworks' adapters to build on.

It knows no framework. An adapter hands it NumPy arrays, or any tensors together with a `DeviceOps`.
`basics` is the part of Horovod's API that is the same in every adapter, and `collectives` is
what an adapter wraps.
"""
