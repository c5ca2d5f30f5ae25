"""Looks inside any nested input or output."""
