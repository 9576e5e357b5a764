"""Renders what the compiler decided."""

from trtsub.report.report import Report

__all__ = ["Report"]
