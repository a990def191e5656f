"""`bench`: what a memory costs in time and in memory."""
