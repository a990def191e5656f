"""Users' texts, and what turns them into ids: documents, tokenizers, chat templates."""
