"""`trtsub exec` puts this folder first on PYTHONPATH, so each Python runs its sitecustomize."""
