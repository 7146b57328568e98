"""`commlib bench generate`: tensor-parallel generation, beside Gloo and one process."""
