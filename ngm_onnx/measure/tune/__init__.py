"""`tune`: the settings that suit a text."""
