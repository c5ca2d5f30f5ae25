"""Finds where a call's time goes: in which operators, and for which module and line."""
