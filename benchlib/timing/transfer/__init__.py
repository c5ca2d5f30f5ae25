"""The user's code as a worker gets it: the caller's own objects, or a pickle for a new Python."""
