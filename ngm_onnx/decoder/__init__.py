"""What an exported model is: its files, inputs and cache, embedding and residual stream."""
