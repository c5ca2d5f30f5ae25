"""Gives each compared git revision its own files and imports."""
