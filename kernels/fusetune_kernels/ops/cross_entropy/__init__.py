"""A linear layer and its cross-entropy loss, without all the logits."""
