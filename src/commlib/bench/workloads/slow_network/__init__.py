"""`commlib bench train -H`: each compressor and algorithm, beside those of PyTorch."""
