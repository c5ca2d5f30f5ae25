"""The pytest plug-in. pytest loads `hooks.py` in every run, so that module must stay light."""
