"""The machine and the process: cores, memory, devices, and torch's global state."""
