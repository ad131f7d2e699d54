"""The built-in models: their settings, what every kind must do, and how each is scored."""
