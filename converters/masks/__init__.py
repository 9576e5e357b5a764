"""`y[mask] = f(x[mask])`: finds the nodes that work on the selected rows, and pads those rows."""
