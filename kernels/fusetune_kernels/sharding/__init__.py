"""DTensor and tensor-parallel rules. Each module is imported when a sharded tensor first reaches its kernel."""
