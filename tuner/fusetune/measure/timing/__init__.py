"""Takes samples on the CPU or a GPU, and detects when a busy machine disturbed them."""
