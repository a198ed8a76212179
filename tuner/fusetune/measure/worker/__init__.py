"""The process that measures on one device: the caller's side, the child's side, and the messages between them."""
