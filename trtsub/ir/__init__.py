"""The indexed graph that all stages read, and the means to write new nodes and to cut parts out."""
