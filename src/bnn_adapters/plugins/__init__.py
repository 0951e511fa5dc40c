"""The built-in entry points. None imports its array library until a hook needs it."""
