"""From stored trials to estimates and tables. Nothing here measures."""
