"""Between torch tensors and a version's files. Only `ranks` loads without torch."""
