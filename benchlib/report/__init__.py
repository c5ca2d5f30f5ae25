"""From tables to sentences, files and pages."""
