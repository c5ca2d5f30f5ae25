"""Other processes: how they are started, given commands, suspended and ended."""
