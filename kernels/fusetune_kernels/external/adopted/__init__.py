"""Libraries' `@triton.autotune` kernels, adopted unedited: naming, recording, replay and the hook."""
