"""Measured choices: the file format, the plan in force, and how it is measured and shared."""
