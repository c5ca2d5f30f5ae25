"""Inspects, copies and restores nested inputs, outputs and other objects of a workload."""
