"""`eval`: whether a memory helps, on a text or on tasks."""
