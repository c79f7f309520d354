"""What the tests share: calls as values, data, storage, and the checks."""
