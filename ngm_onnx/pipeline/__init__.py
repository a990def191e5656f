"""`transform` itself: the recipe, the passes in their order, and the output folder."""
