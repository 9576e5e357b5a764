"""Turns a candidate into a bundle, with the facts that its report shows."""
