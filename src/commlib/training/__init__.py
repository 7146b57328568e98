"""The training engine: collectives that match by name, on which the frameworks' adapters build.

It imports no framework. An adapter passes it NumPy arrays, or any tensors together with a
`DeviceOps`. `basics` is the part of Horovod's API that is the same in every adapter, and
`collectives` is what an adapter wraps.
"""
