"""Plain values that all other parts share: cases, settings, workloads and failures."""
