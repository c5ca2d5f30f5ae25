"""From a run to sentences, tables and pages. Nothing here belongs to a single notebook."""
