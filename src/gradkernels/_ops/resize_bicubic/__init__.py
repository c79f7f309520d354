"""Bicubic resizing."""
